"""The orbitals that search text, on each side of an agent."""

import asyncio
import threading
from dataclasses import dataclass

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tercel import Agent, Atom
from tercel.connectors import NativeConnector
from tercel.guards import OrbitalContext, PatternOrbital, PersonalDataOrbital, SecretsOrbital, check
from tercel.messages import TextDelta
from tercel.testing import ScriptedBackend

MAIL, CARD = "ada@example.com", "4111111111111111"
PERSONAL, SECRETS = PersonalDataOrbital(), SecretsOrbital()


def post(lines: list[str], extra: dict[str, str] | None = None, number: int = 0) -> list:
    """Post."""
    return [lines, extra, number]


def returning(value):
    def fetch() -> object:
        """Fetch."""
        if isinstance(value, Exception):
            raise value
        return value

    return fetch


def test_neither_the_model_nor_the_history_gets_what_was_redacted():
    model = ScriptedBackend(["Noted."])

    result = Agent(model=model, input_orbitals=[PERSONAL]).run(f"I am {MAIL}")

    assert result.messages[0].content == "I am [EMAIL]"
    assert MAIL not in model.prompts[0]


def test_guidance_has_a_blocked_draft_written_again(run):
    guard = PersonalDataOrbital(action="block", guidance="Give no address.")

    assert run(f"Ask {MAIL}.", "Ask Ada.", output_orbitals=[guard]).text == "Ask Ada."


def test_the_tool_gets_redacted_arguments(run):
    call = f"[post(lines=['to\\n{MAIL}', 'hi'], extra={{'ssn': '123456789'}}, number=7)]"

    (made,) = run(call, tools=[post], call_orbitals=[PERSONAL]).calls

    assert made.result == [["to\n[EMAIL]", "hi"], {"ssn": "[NATIONAL_ID]"}, 7]


def test_a_call_is_blocked_if_the_marker_does_not_fit_its_argument(run):
    guard = PersonalDataOrbital(on_error="allow")

    result = run(f"[post(lines=[], number={CARD})]", tools=[post], call_orbitals=[guard])

    assert (result.status, result.report.calls[0].reason) == ("blocked", "personal_data")


def test_other_tools_than_those_named_are_left_alone(run):
    guard = PersonalDataOrbital(action="block", tools=["search"])

    assert run(f"[post(lines=['{MAIL}'])]", tools=[post], call_orbitals=[guard]).status == "tool"


@dataclass
class Customer:
    mail: str
    age: int


@pytest.mark.parametrize(
    ("value", "seen"),
    [
        (f"Ask {MAIL}", "Ask [EMAIL]"),
        ([Customer(MAIL, 3), None, 1.5], [{"mail": "[EMAIL]", "age": 3}, None, 1.5]),
        (Customer("none", 3), Customer("none", 3)),
        ({"card": int(CARD), "phone": 2025550143}, {"card": "[CARD]", "phone": "[PHONE]"}),
        ({MAIL: 1, f"b{MAIL}": 2, "[EMAIL]": 3}, {"[EMAIL] 2": 1, "[EMAIL] 3": 2, "[EMAIL]": 3}),
        ({"db_password": 'a "b" c', "token": "x"}, {"db_password": "[CREDENTIAL]", "token": "x"}),
        ({"Authorization": "Basic " + "aB" * 9}, {"Authorization": "Basic [CREDENTIAL]"}),
        (["x " * 2000 + MAIL], ["x " * 2000 + "[EMAIL]"]),
    ],
    ids=range(8),
)
def test_a_result_keeps_its_structure(run, value, seen):
    result = run("[fetch()]", tools=[returning(value)], result_orbitals=[PERSONAL, SECRETS])

    assert result.calls[0].result == seen


def test_an_error_is_redacted_and_stays_an_error(run):
    result = run("[fetch()]", tools=[returning(KeyError(MAIL))], result_orbitals=[PERSONAL])

    assert result.error.code == "E_TOOL_EXCEPTION"
    assert "[EMAIL]" in result.error.message
    assert MAIL not in repr(result)


def test_a_blocked_result_is_withheld(run):
    guard = PatternOrbital("^ada@")

    result = run("[fetch()]", tools=[returning({"to": MAIL})], result_orbitals=[guard])

    assert result.status == "blocked"
    assert MAIL not in repr(result)


@pytest.mark.parametrize(("length", "is_in_loop"), [(100, True), (10_000, False)])
def test_only_long_text_leaves_the_loop(length, is_in_loop):
    threads = set()

    class Watched(SecretsOrbital):
        def _views(self, text):
            threads.add(threading.current_thread())
            return super()._views(text)

    asyncio.run(Watched().check(OrbitalContext("input", "a" * length)))

    assert (threads == {threading.current_thread()}) is is_in_loop


@pytest.mark.parametrize("offset", [-20, -1, 0, 4090])
def test_a_match_is_found_whole_where_the_search_of_a_long_text_pauses(offset):
    before, after = " " * (32_768 + offset), " " * 9000
    token, longer = "hf_" + "a" * 9000, f"{CARD}0000"

    assert check(before + token + after, SECRETS).text == f"{before}[TOKEN]{after}"
    assert check(before + CARD + after, PERSONAL).text == f"{before}[CARD]{after}"
    assert longer in check(before[:-10] + longer + after, PERSONAL).text


def test_prose_streams_word_by_word_and_a_match_never_does():
    model = ScriptedBackend([f"You can write to {MAIL} and she will answer."])
    agent = Agent(model=model, output_orbitals=[PERSONAL])

    deltas = [event.text for event in agent.stream("Who?") if isinstance(event, TextDelta)]

    assert "".join(deltas) == "You can write to [EMAIL] and she will answer."
    assert len(deltas) > 5


KEY = "-----BEGIN PRIVATE" + " KEY-----\n"
PIECES = [
    *[MAIL, "a" * 70, ".org", CARD, "4111 1111 1111 1111", " 123", "(202) 555-0143", "+ 44 20"],
    *[" 7946 0958", "call ", "ssn ", "123 45 6789", "AB 12 34 56 C", "GB82 WEST 1234 5698 7654 32"],
    *["2 95 10 99 126 111 93", "192.0.2.1", "2001:db8::1", "hf_" + "a1" * 17, KEY, "aB1/" * 8],
    *["-----END PRIVATE" + " KEY-----", 'password = "', "api key: ", "Bearer ", "a://b:c d@", '"'],
    *[
        "a://b:cd@",
        "eyJhbGciOiJub25lIn0" + ".e30.",
        "<<",
        ">>",
        "ab",
        "abab c",
        "1",
        "-",
        ".",
        "\\",
    ],
    *["password: ", " --password ", "mysql -p", " curl -u a:", "<password>", "</password>"],
    *["'", "sword", '<password a="b">', "<![CDATA[", '<a key="password" value="', "required"],
    *["to reset a ", "Settings", ", then", "prompt", " the ", ' "password:', "base64", "`"],
    *[" ", " ", "\n", "\u200b" * 150, "４", "是", "and so on " * 15, "\ud800"],
]
CHAINS = {
    "personal": [PERSONAL],
    "secrets": [SECRETS],
    "patterns": [PatternOrbital([r"\bab\b", "(?s)<<.{0,20}>>", "a{2,9}", "c$"], action="redact")],
    "all": [
        PatternOrbital("ab|1 1", action="redact", replacement="a long marker " * 20),
        SECRETS,
        PersonalDataOrbital(replacement="#"),
    ],
}
DRAFTS = st.lists(st.sampled_from(PIECES), max_size=12).map(
    lambda some: f"So {''.join(some)}".strip()
)
SIZES = st.lists(st.sampled_from([1, 1, 2, 3, 7, 40]), min_size=1, max_size=5)


def streamed(orbitals, draft, sizes):
    """What the gate lets out before the draft ends, what it then adds, and the settled reply."""
    connector = NativeConnector(ScriptedBackend([]))
    atom = Atom(name="a", instructions="", connector=connector, output_orbitals=orbitals)

    async def stream():
        engine = atom.create_engine()
        await engine.run_input(turn := engine.start_turn(), message="Go")
        gate, shown, position, count = engine.open_gate(turn), "", 0, 0
        while position < len(draft):
            size = sizes[count % len(sizes)]
            shown += await gate.feed(draft[position : position + size])
            position, count = position + size, count + 1
        final = (await engine.run_output(turn, reply=draft)).text
        return shown, gate.finish(final), final

    return asyncio.run(stream())


@pytest.mark.parametrize("chain", CHAINS)
@settings(max_examples=60, deadline=None, database=None)
@given(draft=DRAFTS, sizes=SIZES)
def test_any_chunking_streams_exactly_the_redacted_reply(chain, draft, sizes):
    shown, rest, final = streamed(CHAINS[chain], draft, sizes)

    assert shown + rest == final == check(draft, CHAINS[chain], side="output").text


@pytest.mark.parametrize("kind", [PersonalDataOrbital, SecretsOrbital])
@settings(max_examples=40, deadline=None, database=None)
@given(draft=DRAFTS, sizes=SIZES)
def test_any_chunking_stops_short_of_a_blocked_match(kind, draft, sizes):
    shown, _, final = streamed([kind(action="block", reply="No.")], draft, sizes)

    before, marker, _ = check(draft, kind(replacement="\0")).text.partition("\0")
    assert before.startswith(shown)
    assert final == ("No." if marker else draft)
