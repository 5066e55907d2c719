"""Whatever is asked and whatever the model writes, a run ends in a result."""

from datetime import date, datetime, time
from typing import Literal

from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from tercel import Agent
from tercel.messages import ToolCall
from tercel.routing._syntax import write_calls
from tests.routing.doubles import Fixed, Wishful, Words
from tests.routing.tracing import DATE, DATETIME, NUMBER, TEXT, TIME, ground, with_result

seeded = settings(
    derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck)
)

PIECES = """plan visit 0 1 5 12 31 90 1,250 0,5 1.2.3 1e99 1/2 ½ ² ٣ k m h % $ a an and half quarter
    hundred trillion point one twenty-first minutes hours days months years GB ago in at for from to
    past before after next last this week May Feb 29 Friday frıday İ tomorrow noon pm 7:30 24:00
    9999-12-31 0001-01-01 31/12/99 on 2027 " ' « » “ ” ( [ \\ , . ? not don't red AB-12 a@b.co /a/b
    é 東京 \u2060 \ud800""".split()  # noqa: SIM905
texts = st.builds(
    str.join,
    st.sampled_from([" ", " ", ""]),
    st.lists(st.sampled_from(PIECES) | st.text(max_size=3), max_size=12),
)
odd = st.sampled_from(["2022-02-30", "9999-12-31T23:59:00Z", "2027-01-01 99:99", "29:59", 10**400])
scalars = texts | odd | st.integers() | st.integers(0, 100) | st.floats() | st.booleans()
values = scalars | st.none() | st.lists(scalars, max_size=3) | st.dictionaries(texts, scalars)
KINDS = {
    "minutes": (int, st.integers(0, 100)),
    "hours": (float, st.floats(0, 10)),
    "order_id": (str, texts),
    "day": (date, st.dates().map(str)),
    "at": (time, st.times().map(str)),
    "start": (datetime, st.datetimes().map(datetime.isoformat)),
    "colour": (str, st.sampled_from(["red", "blue"])),
    "names": (list, st.lists(texts, max_size=2)),
    "loud": (bool, st.booleans()),
}
fitting = st.fixed_dictionaries({}, optional={name: kind[1] for name, kind in KINDS.items()})


@settings(seeded, max_examples=300)
@given(texts, texts, values, st.sampled_from([TEXT, NUMBER, DATE, TIME, DATETIME]))
def test_grounding_takes_any_value_for_any_parameter(text, result, value, schema):
    written = dict.fromkeys(["minutes", "size_mb", "order_id", "text"], value)

    kept = ground(with_result(text, result), written, **dict.fromkeys(written, schema))

    assert kept.keys() <= written.keys()


@settings(seeded, max_examples=120)
@given(
    texts,
    fitting,
    st.dictionaries(st.sampled_from([*KINDS, "other"]), values, max_size=1),
    st.sampled_from([Fixed, Wishful]),
)
def test_a_tool_runs_only_with_arguments_that_fit_its_signature(text, good, bad, kind):
    received = []

    def plan_visit(
        minutes: int,
        hours: float = 0.0,
        order_id: str = "",
        day: date = date.min,
        at: time = time.min,
        start: datetime = datetime.min,
        colour: Literal["red", "blue"] = "red",
        names: list[str] = [],  # noqa: B006
        loud: bool = False,
    ):
        """Plan a visit."""
        received.append({name: value for name, value in locals().items() if name in KINDS})

    reply = write_calls([ToolCall("plan_visit", {"minutes": 5} | good | bad)], "python")
    model = kind(reply)
    model.max_output_tokens = 64
    agent = Agent([plan_visit], model=model, encoder=Words(), min_confidence=0, max_repairs=0)

    result = agent.run(f"Plan a visit of 5 minutes {text}")

    assert len(received) == len(result.calls)
    for arguments in received:
        assert all(isinstance(value, KINDS[name][0]) for name, value in arguments.items())
        assert arguments["colour"] in ("red", "blue")
