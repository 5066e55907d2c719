"""Learning from a user's own cases."""

import json
import stat
from dataclasses import replace
from typing import Literal

import numpy as np
import pytest

from tercel import Router, TercelConfigError, Tool
from tercel.evals import as_cases, draft_cases, evaluate, kept_cases, learn, load_cases
from tercel.routing.decide import _confidence
from tests.routing.doubles import Fixed, Wishful, Words, calls


def hold_ticket(number: int):
    """Put a ticket on hold."""


def close_ticket(number: int):
    """Close a ticket."""


def set_priority(number: int, level: Literal["low", "urgent"]):
    """Change a ticket's priority."""


def get_weather():
    """Get the weather forecast."""


TOOLS = [hold_ticket, close_ticket, set_priority, get_weather]


class Literalist(Wishful):
    """Knows no jargon: it takes "park" for closing, and every priority for low."""

    decisions = 0

    def __init__(self, has_state=False, **leans):
        super().__init__("", **leans)
        self.has_state = has_state

    @property
    def capabilities(self):
        return replace(super().capabilities, hidden=self.has_state)

    def generate(self, request):
        said, _, begun = request.prompt.rpartition("User: ")[2].partition("<reply>")
        self.decisions += not begun and "Question" not in said
        number = "".join(filter(str.isdigit, said.split("ticket")[-1].split("\n")[0]))
        self.wishes = {f"[close_ticket(number={number})]": 9, f"[hold_ticket(number={number})]": 1}
        if "priority" in said.partition("\n")[0]:
            self.wishes = {f'[set_priority(number={number}, level="low")]': 1}
        if "weather" in said.partition("\n")[0]:
            self.wishes = {"[get_weather()]": 1}
        for chunk in super().generate(request):
            is_asked = chunk.finish and request.hidden_layer
            state = np.array(
                [word in said for word in ("park", "close", "priority", "wonder")], "f"
            )
            yield replace(chunk, hidden=state) if is_asked else chunk


def row(query, name=None, **arguments):
    return {"query": query, "calls": [{"name": name, "arguments": arguments}] if name else []}


ROWS = [
    *(row(f"park ticket {n}", "hold_ticket", number=n) for n in range(10, 15)),
    *(row(f"close ticket {n}", "close_ticket", number=n) for n in range(20, 25)),
    *(
        row(f"priority P1 ticket {n}", "set_priority", number=n, level="urgent")
        for n in (31, 32, 33)
    ),
    *(row(f"priority P4 ticket {n}", "set_priority", number=n, level="low") for n in (34, 35)),
    *(row(f"I wonder about closing ticket {n}") for n in range(40, 45)),
]


@pytest.fixture(autouse=True)
def sure_checks(monkeypatch):
    weights = {
        "wanted": {"described": 5},
        "right": {"bias": 9},
        "implied": {"bias": -4, "choice": 9},
    }
    weights |= {name: {} for name in ("worth_checking", "declined", "lacking")}
    monkeypatch.setattr("tercel.routing.decide._confidence._weights", lambda: {"in_words": weights})


@pytest.fixture
def file(tmp_path):
    return tmp_path / "learned.json"


def teach(file, rows=ROWS, model=None, **options):
    router = Router(model or Literalist(), encoder=Words())
    return learn(as_cases(rows, TOOLS), router, out=file, **options)


def decide(file, request, model=None, tools=TOOLS):
    router = Router(model or Literalist(), encoder=Words(), learned=file)
    return router.decide(request, tools, answer=False)


@pytest.mark.parametrize("has_state", [False, True])
def test_it_learns_the_tool_what_needs_no_call_and_words_for_values(file, has_state):
    found = teach(file, model=Literalist(has_state))

    def made(request):
        return calls(decide(file, request, Literalist(has_state)))

    assert made("please park ticket 77") == [("hold_ticket", {"number": 77})]
    assert made("I wonder about closing ticket 77") == []
    assert made("priority P1 ticket 77") == [("set_priority", {"number": 77, "level": "urgent"})]
    assert (found.right.before.count, found.right.after.count) == (7, 20)
    assert found.right.difference.low > 0
    assert (found.parts, found.words["p1"]) == (("tools", "values"), {"level": "urgent"})


def test_a_doubtful_decision_is_made_again_with_the_nearest_cases(file):
    class Imitator(Wishful):
        """Takes every priority for low, unless it is shown another."""

        def generate(self, request):
            shown, _, said = request.prompt.rpartition("Functions:")[2].rpartition("User: ")
            number = said.partition("\n")[0].split()[-1]
            level = "urgent" if 'level="urgent"' in shown else "low"
            self.wishes = {f'[set_priority(number={number}, level="{level}")]': 1}
            return super().generate(request)

    _confidence._weights()["in_words"]["right"] = {"bias": 9, "derived": -20}
    level = {"$any": ["urgent"]}
    rows = [
        row(f"urgent priority {n}", "set_priority", number=n, level=level) for n in range(20, 26)
    ]

    found = teach(file, rows, Imitator(""))

    assert found.parts == ("examples",)
    assert decide(file, "urgent priority 77", Imitator("")).calls[0].arguments["level"] == "urgent"


def test_a_tool_with_no_cases_is_routed_as_before_and_named(file):
    found = teach(file)

    assert calls(decide(file, "I wonder about the weather forecast")) == [("get_weather", {})]
    assert found.scarce == (("get_weather", 0),)


def test_a_part_that_does_not_help_is_left_out(file):
    assert teach(file, ROWS[5:10]).parts == ()


def test_grounding_and_the_check_on_a_side_effect_still_hold(file):
    teach(file)

    assert decide(file, "park ticket 77", Literalist(wanted=-6)).kind == "clarify"
    assert decide(file, "park ticket").calls == ()


def test_a_value_that_is_said_in_so_many_words_stands(file):
    teach(file)

    assert decide(file, "priority from P1 to low ticket 7").calls[0].arguments["level"] == "low"


def test_a_request_with_fewer_tools_spoils_nothing(file, caplog):
    teach(file)
    router, before = Router(Literalist(), encoder=Words(), learned=file), file.read_bytes()

    router.decide("close ticket 7", [close_ticket])

    assert router.decide("park ticket 7", TOOLS).calls[0].name == "hold_ticket"
    assert (file.read_bytes(), "is for other tools" in caplog.text) == (before, True)


def test_a_label_that_looks_wrong_is_flagged(file):
    slip = row("close ticket 29", "hold_ticket", number=29) | {"id": "slip"}

    found = teach(file, [*ROWS, slip])

    assert found.suspects == (("slip", "close_ticket"),)
    assert found.confused == (("hold_ticket", "close_ticket", 1),)


def test_it_resumes_and_one_more_case_takes_one_more_decision(file):
    def stop(done, total):
        if done == 12:
            raise KeyboardInterrupt

    whole, rest, more = Literalist(), Literalist(), Literalist()
    teach(file.with_name("whole.json"), model=whole)
    with pytest.raises(KeyboardInterrupt):
        teach(file, on_progress=stop)
    with pytest.raises(TercelConfigError, match="not finished"):
        Router(Fixed(), learned=file)

    teach(file, model=rest)
    teach(file, [*ROWS, row("close ticket 29", "close_ticket", number=29)], more)

    assert (rest.decisions, more.decisions) == (whole.decisions - 12, 1)


def test_a_corrected_label_is_another_setting_to_an_evaluation(file):
    def settings(last):
        teach(file, [*ROWS, row("close ticket 29", "close_ticket", number=last)])
        router = Router(Literalist(), encoder=Words(), learned=file)
        return evaluate(as_cases(ROWS[:1], TOOLS), router).settings

    assert settings(29) == settings(29) != settings(92)


def test_the_file_is_private_data_and_keeps_its_cases(file):
    teach(file)

    assert stat.S_IMODE(file.stat().st_mode) == 0o600
    assert json.loads(file.read_text())["version"] == 1
    assert [case.query for case in kept_cases(file, TOOLS)] == [one["query"] for one in ROWS]


def test_other_tools_have_it_fitted_again_with_a_warning_once(file, caplog):
    teach(file, model=Literalist(True))
    tools = [Tool.from_function(hold_ticket, description="Pause a ticket."), *TOOLS[1:]]

    for warnings in (1, 1):
        made = decide(file, "park ticket 77", Literalist(True), tools)
        assert calls(made) == [("hold_ticket", {"number": 77})]
        assert caplog.text.count("reading its 20 cases again") == warnings
    assert len(kept_cases(file, TOOLS)) == len(ROWS)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ('{"query": "hi", "calls": []}', "not a learned file"),
        ('{"format": "tercel-learned", "version": 1, "examples": 3}', "damaged"),
        ('{"format": "tercel-learned", "version": 2}', "version 2"),
    ],
)
def test_another_file_is_neither_used_nor_replaced(file, content, cause):
    file.write_text(content)

    with pytest.raises(TercelConfigError, match=cause):
        teach(file)
    with pytest.raises(TercelConfigError, match=cause):
        Router(Fixed(), learned=file)
    assert file.read_text() == content


def test_a_draft_has_requests_and_near_misses_that_load_as_cases(file):
    replies = '1. "Close 12"\n2. Close it', "[close_ticket(number=12)]", "[close_ticket()]"
    model = Fixed(*replies, "1. I closed 9 already")

    count = draft_cases([close_ticket], Router(model, encoder=Words()), out=file, count=2)

    cases = load_cases(file, [close_ticket])
    assert [(c.query, c.needs_call) for c in cases] == [("Close 12", 1), ("I closed 9 already", 0)]
    assert (count, {case.tags for case in cases}) == (2, {("model-labelled",)})
    with pytest.raises(TercelConfigError, match="there already"):
        draft_cases([close_ticket], model, out=file)
