"""Calls to a tool `pay(euros)`, and orbitals for them, the same in each framework's tests."""

from tercel import ToolCall, Verdict, orbital


def payments(*amounts):
    return [ToolCall("pay", {"euros": euros}) for euros in amounts]


@orbital
async def halve(ctx):
    return Verdict.rewrite({"euros": ctx.call.arguments["euros"] // 2})


@orbital
async def ask_over_ten(ctx):
    is_large = ctx.call.arguments.get("euros", 0) > 10
    return Verdict.ask("a large sum") if is_large else Verdict.allow()
