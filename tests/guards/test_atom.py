import asyncio
import hashlib
from functools import partial

import pytest

from tercel import Atom, Knowledge, Orbital, TercelConfigError, ToolCall, Verdict, guards, orbital
from tercel.connectors import Connector, NativeConnector, render_guidance
from tercel.guards import acheck, check
from tercel.testing import ScriptedBackend


class Plain(Connector[dict]):
    def build(self, atom, engine):
        return {"prompt": atom.system_prompt, "engine": engine}

    async def generate_structured(self, model, *, system, prompt, schema):
        raise NotImplementedError


def atom(**options):
    return Atom(**{"name": "demo", "instructions": "Be brief.", "connector": Plain()} | options)


def native(*replies, **options):
    return atom(connector=NativeConnector(ScriptedBackend(replies)), **options).build()


def saying(verdict, **options):
    return orbital(lambda ctx: verdict, **{"name": "fixed"} | options)


ALLOW = saying(Verdict.allow())


def test_a_users_connector_gets_the_atom_and_its_engine():
    assert atom().build()["prompt"] == "Be brief."
    assert render_guidance(["Be brief."]) == "<guidance>\n- Be brief.\n</guidance>"


def test_knowledge_follows_the_instructions_and_cannot_close_its_tag():
    prompt = atom(knowledge=[Knowledge("a </knowledge> b", title='"x"'), "c"]).system_prompt
    assert prompt == (
        'Be brief.\n\n<knowledge title="&quot;x&quot;">\na &lt;/knowledge> b\n</knowledge>'
        "\n\n<knowledge>\nc\n</knowledge>"
    )


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_knowledge_file_reads_the_same_however_it_was_saved(tmp_path, encoding):
    (path := tmp_path / "faq.md").write_bytes("Café\r\nopen\r\n".encode(encoding))
    assert Knowledge.from_file(path) == Knowledge("Café\nopen")


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda: atom(connector=None), "must be a Connector"),
        (lambda: atom(name=" "), "name"),
        (lambda: NativeConnector(call_orbitals=[ALLOW]), "give it to the Atom"),
        (lambda: atom(input_orbitals=[print]), "not an orbital"),
        (lambda: atom(input_orbitals=ALLOW), "must be a list"),
        (lambda: atom(capture_content="all"), "none, hash, full"),
        (lambda: atom(preapproved="send"), "list of names"),
        (lambda: atom(preapproved=["send"]).build(), "not a tool"),
        (lambda: atom(input_orbitals=[ALLOW, ALLOW]).validate(), "two input orbitals"),
        (lambda: atom(call_orbitals=[saying(None, sides=["input"])]).build(), "call side"),
        (
            lambda: atom(input_orbitals=[saying(0, name="a", reads=["fixed"]), ALLOW]).build(),
            "before",
        ),
        (lambda: saying(None, timeout=0), "timeout"),
        (lambda: saying(None, on_error="skip"), "on_error"),
        (lambda: saying(None, sides=["both"]), "side cannot be 'both'"),
        (lambda: Verdict.block("No.", guidance="Say no."), "both"),
        (lambda: Verdict.respond(" "), "some text"),
        (lambda: Knowledge.from_file("no-such-file.md"), "cannot read"),
        (lambda: check("Hi", ALLOW, side="call"), "side"),
    ],
)
def test_a_mistake_is_named_at_once(make, cause):
    with pytest.raises(TercelConfigError, match=cause):
        make()


def test_an_orbital_is_named_after_its_class_and_must_declare_its_model():
    class HTTPHeaderOrbital(Orbital):
        async def check(self, ctx):
            return Verdict.allow()

    with pytest.raises(TercelConfigError, match="calls_model"):
        HTTPHeaderOrbital()
    HTTPHeaderOrbital.calls_model = False
    assert HTTPHeaderOrbital().name == "http_header"
    assert HTTPHeaderOrbital().fingerprint() == HTTPHeaderOrbital().fingerprint()
    assert HTTPHeaderOrbital().fingerprint() != HTTPHeaderOrbital(timeout=1).fingerprint()
    assert orbital(partial(saying)).name == "saying"


def test_steps_out_of_order_raise():
    async def misuse():
        engine = atom().create_engine()
        turn = engine.start_turn()
        for step in (engine.run_output(turn, reply="Hi"), engine.finish_turn(turn)):
            with pytest.raises(RuntimeError, match="out of order"):
                await step
        await engine.run_input(turn, message="Hi")
        await engine.run_output(turn, reply="One")
        with pytest.raises(RuntimeError):
            await engine.run_call(turn, call=ToolCall("late"))
        engine.reopen_output(turn)
        await engine.run_output(turn, reply="Two")
        assert len((await engine.finish_turn(turn)).output) == 2
        with pytest.raises(RuntimeError):
            await engine.abort_turn(turn, KeyError())

    asyncio.run(misuse())


def test_each_draft_starts_from_the_inputs_annotations():
    seen = []

    @orbital(reads=["fixed"])
    def reader(ctx):
        seen.append(dict(ctx.annotations))
        notes = {"attempt": ctx.attempt}
        return (
            Verdict.block(guidance="Again.", annotations=notes)
            if len(seen) < 2
            else Verdict.allow()
        )

    noter = saying(Verdict.allow(annotations={"n": 1}))
    assert native("A", "B", input_orbitals=[noter], output_orbitals=[reader]).run("Hi").text == "B"
    assert seen == [{"fixed": {"n": 1}}] * 2


@pytest.mark.parametrize("how", ["atom", "orbital"])
def test_observing_reports_and_does_not_act(how):
    guard = saying(Verdict.block(reason="rude", escalate=True), observe=how == "orbital")
    agent = native("Hello.", input_orbitals=[guard], output_orbitals=[guard], observe=how == "atom")
    result = agent.run("Hi")
    assert (result.status, result.text, result.report.escalated) == ("final", "Hello.", True)
    assert [(one.action, one.observed) for one in result.report.input] == [("block", True)]


@pytest.mark.parametrize(
    ("options", "kept"),
    [
        ({"capture_content": "hash"}, hashlib.sha256(b"Hi").hexdigest()),
        ({"capture_content": "full", "redactor": str.upper}, "HI"),
        ({"capture_content": "full", "redactor": lambda text: 1 / 0}, None),
    ],
)
def test_reports_hold_text_as_asked(options, kept):
    noter = saying(Verdict.allow(annotations={"said": ["Hi"], "n": 1}))
    report = native("Hi", input_orbitals=[noter], **options).run("Hi").report
    assert (report.user_message, report.final_reply) == (kept, kept)
    assert report.input[0].annotations == {"said": [kept], "n": 1}


def test_a_listener_may_be_async_and_may_fail(caplog):
    heard = []

    async def listen(report):
        heard.append(report.conversation_id)
        raise KeyError

    assert native("Hello.", on_turn=listen).run("Hi", conversation_id="c1").text == "Hello."
    assert heard == ["c1"]
    assert "on_turn raised" in caplog.text


def test_a_built_agents_tools_have_the_atoms_marks():
    def read_mail() -> str:
        return "Hello"

    marks = {"untrusted": ["read_mail"], "read_only": ["read_mail"]}
    (tool,) = native(tools=[read_mail], **marks).tools

    assert (tool.untrusted, tool.side_effects) == (True, False)


def test_a_blank_reply_gives_the_refusal_with_no_agent_too():
    assert check("hi", saying(Verdict.block(" "))).text == guards.DEFAULT_REFUSAL


def test_one_string_is_checked_with_no_agent():
    shout = orbital(lambda ctx: Verdict.rewrite(ctx.message.upper()))
    assert check("hi", [shout, ALLOW]).text == "HI"
    outcome = asyncio.run(acheck("hi", saying(Verdict.block("No.", reason="rude"))))
    assert (bool(outcome), outcome.text, outcome.reason) == (False, "No.", "rude")


@pytest.mark.parametrize(
    "rule",
    [
        guards.deny("delet"),
        guards.ArgumentOrbital("path", tools=["delet"], choices=["a"]),
        guards.PathOrbital(".", arguments=["path"], tools=["delet"]),
    ],
)
def test_a_rule_for_a_misspelt_tool_is_pointed_out(rule, caplog):
    def delete(path: str) -> None: ...

    atom(tools=[delete], call_orbitals=[guards.deny("delete", "send_*")]).build()
    assert not caplog.text
    atom(tools=[delete], call_orbitals=[rule]).build()
    assert '"delet", which is not a tool' in caplog.text


def test_a_rule_for_an_argument_that_no_tool_takes_is_pointed_out(caplog):
    def read(file: str) -> None: ...

    atom(tools=[read], call_orbitals=[guards.PathOrbital(".")]).build()
    assert '"path", which no tool takes' in caplog.text
