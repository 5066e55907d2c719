import asyncio

from hypothesis import given, settings
from hypothesis import strategies as st

from tercel import Agent, Atom, TextDelta, Verdict, orbital
from tercel.connectors import NativeConnector
from tercel.guards import SecretsOrbital
from tercel.testing import ScriptedBackend

WORD = "top secret"


@orbital(lookahead=len(WORD))
async def redact(ctx):
    return Verdict.rewrite(ctx.message.replace(WORD, "[…]"))


@orbital(lookahead=len(WORD))
async def forbid(ctx):
    return Verdict.block("No.") if WORD in ctx.message else Verdict.allow()


def deltas(reply, *guards, **options):
    agent = Agent(model=ScriptedBackend([reply]), output_orbitals=guards, **options)
    return [event.text for event in agent.stream("Hi") if isinstance(event, TextDelta)]


async def through_the_gate(pieces, guard):
    connector = NativeConnector(ScriptedBackend([]))
    atom = Atom(name="a", instructions="", connector=connector, output_orbitals=[guard])
    engine = atom.create_engine()
    await engine.run_input(turn := engine.start_turn(), message="Hi")
    gate = engine.open_gate(turn)
    early = "".join([await gate.feed(piece) for piece in pieces])
    decision = await engine.run_output(turn, reply="".join(pieces))
    return early, gate.finish(decision.text)


PIECES = st.lists(st.sampled_from(["top", " ", "sec", "ret", "top s", "ecret", "x"]), max_size=30)


@settings(deadline=None)
@given(PIECES)
def test_a_match_split_across_chunks_is_redacted(pieces):
    pieces = ["A", *pieces, "."]
    early, rest = asyncio.run(through_the_gate(pieces, redact))
    assert early + rest == "".join(pieces).replace(WORD, "[…]")


@settings(deadline=None)
@given(PIECES, PIECES)
def test_nothing_of_a_blocked_match_goes_out(before, after):
    pieces = [*before, "top", " sec", "ret", *after]
    early, rest = asyncio.run(through_the_gate(pieces, forbid))
    assert len(early) <= "".join(pieces).index(WORD)
    assert rest.strip() == "No."


def test_text_goes_out_as_soon_as_it_is_past_the_lookahead():
    assert deltas("one two three four five six", redact) == [
        "one",
        " two ",
        "three",
        " fou",
        "r five six",
    ]


def test_an_orbital_that_needs_the_whole_reply_buffers_it():
    assert deltas("one two three four", redact, orbital(lambda ctx: Verdict.allow())) == [
        "one two three four"
    ]


def test_an_observing_orbital_holds_nothing_back():
    assert deltas("a top secret", forbid, observe=True) == ["a", " top", " secret"]


def test_words_beside_a_call_are_not_released_unchecked():
    def ping() -> str:
        return "pong"

    model = ScriptedBackend(['Leak. <tool_call>{"name": "ping"}</tool_call>', "Done."])
    whole = orbital(lambda ctx: Verdict.allow())
    events = Agent([ping], model=model, max_steps=2, output_orbitals=[whole]).stream("Hi")
    assert [event.text for event in events if isinstance(event, TextDelta)] == ["Done."]


def test_the_checks_of_a_long_reply_read_it_a_bounded_number_of_times():
    read = []

    @orbital(lookahead=0)
    async def count(ctx):
        read.append(len(ctx.message))
        return Verdict.allow()

    asyncio.run(through_the_gate(["word "] * 20_000, count))
    assert sum(read) < 70 * 100_000


def test_leaving_a_stream_aborts_its_turn():
    reports = []
    events = Agent(model=ScriptedBackend(["one two"]), on_turn=reports.append).stream("Hi")
    next(events)
    events.close()
    assert [report.final_action for report in reports] == ["aborted"]


def test_a_later_orbital_that_lengthens_the_text_lets_no_unsettled_part_out():
    longer = orbital(lambda ctx: Verdict.rewrite(ctx.message.replace("p", "p" * 30)), lookahead=0)
    assert "".join(deltas("It is the top secret of all", redact, longer)) == "It is the […] of all"


def test_a_plain_run_checks_the_reply_once():
    seen = []
    spy = orbital(lambda ctx: seen.append(ctx.message) or Verdict.allow(), lookahead=0)
    Agent(model=ScriptedBackend(["one two three"]), output_orbitals=[spy]).run("Hi")
    assert seen == ["one two three"]


def test_cheap_built_ins_check_a_short_stream_with_no_loop(monkeypatch):
    monkeypatch.delattr("tercel.guards._waiting.submit")
    assert len(deltas("one two three four", SecretsOrbital())) > 1
