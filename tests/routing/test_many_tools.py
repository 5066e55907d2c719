import sqlite3
from contextlib import closing

import pytest

from tercel import Router
from tercel.routing.read import _vectors
from tercel.tools import Tool
from tests.routing.doubles import TOOLS, Fixed, Wishful, Words, calls

TIMER = "Start a timer for 10 minutes"


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("TERCEL_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(_vectors, "_memory", {})
    return tmp_path / "cache"


def filler(count):
    return [Tool(f"gadget{index}", f"Polish widget{index}.") for index in range(count)]


def encoded_by_a_new_process(name="words"):
    """How many texts it takes to decide rightly, with nothing in memory."""
    _vectors._memory.clear()
    encoder = Words(name)
    router = Router(Fixed("[set_timer(minutes=10)]"), encoder=encoder, min_confidence=0)
    assert calls(router.decide(TIMER, [*filler(50), *TOOLS])) == [("set_timer", {"minutes": 10})]
    return len(encoder.encoded)


def test_among_thousands_of_tools_the_model_sees_a_few_with_one_for_each_part():
    model = Fixed('[set_timer(minutes=10), get_weather(city="Oslo")]')
    router = Router(model, encoder=Words(), min_confidence=0)

    decision = router.decide(f"{TIMER} and get the weather in Oslo", [*filler(2000), *TOOLS])

    assert [call.name for call in decision.calls] == ["set_timer", "get_weather"]
    assert {"set_timer", "get_weather"} <= decision.explanation.shortlist.keys()
    assert model.prompts[0].count("gadget") < 20


def test_a_huge_enum_is_shortlisted_and_any_of_its_members_can_be_reached():
    zones = [f"Region{number}/Place{number}" for number in range(600)] + ["Europe/Lisbon"]
    clock = Tool("get_time", parameters={"properties": {"zone": {"enum": zones}}})
    model = Wishful('[get_time(zone="Europe/Lisbon")]', implied=4)

    decision = Router(model, encoder=Words()).decide("What time is it in Lisbon?", [clock])

    assert calls(decision) == [("get_time", {"zone": "Europe/Lisbon"})]
    assert model.requests[0].prompt.count("Region") < 20
    assert model.requests[0].private == model.requests[0].prefixes[1:]


def test_like_requests_share_the_start_of_their_prompts():
    model, tools = Fixed(), [*filler(50), *TOOLS]
    router = Router(model, encoder=Words())

    for minutes in (10, 25):
        router.decide(f"Start a timer for {minutes} minutes", tools)

    first, second = (prompt.rpartition("Start a timer for")[0] for prompt in model.prompts[-2:])
    assert "set_timer" in first
    assert first == second


def test_vectors_outlive_the_process_but_not_a_change_of_encoder():
    assert encoded_by_a_new_process() > 100
    assert encoded_by_a_new_process() < 10
    assert encoded_by_a_new_process("another") > 100


def test_a_file_that_is_no_database_is_replaced(cache):
    encoded_by_a_new_process()
    (file,) = cache.iterdir()
    file.write_bytes(b"not a database" * 100)

    assert encoded_by_a_new_process() > 100
    assert encoded_by_a_new_process() < 10


@pytest.mark.parametrize("damage", ["NULL", "'text'", "substr(vector, 1, 8)", "zeroblob(2048)"])
def test_damaged_rows_are_encoded_again(cache, damage):
    encoded_by_a_new_process()
    (file,) = cache.iterdir()
    with closing(sqlite3.connect(file)) as database, database:
        database.execute(f"UPDATE vectors SET vector = {damage}")

    assert encoded_by_a_new_process() > 100
    assert encoded_by_a_new_process() < 10


def test_a_read_only_file_is_still_read(monkeypatch):
    encoded_by_a_new_process()
    connect = sqlite3.connect
    # File modes do not bind root.
    monkeypatch.setattr(sqlite3, "connect", lambda p: connect(f"{p.as_uri()}?mode=ro", uri=True))

    assert encoded_by_a_new_process("another") > 100
    assert encoded_by_a_new_process() < 10


def test_a_cache_folder_that_cannot_be_made_costs_only_time(cache):
    cache.write_text("a file in the folder's place")

    assert encoded_by_a_new_process() == encoded_by_a_new_process()


def test_types_that_share_their_parts_do_not_double_the_prompt_at_each_level():
    def described(levels):
        pair = {side: {"description": f"The {side} branch"} for side in ("left", "right")}
        types = {"t0": {"type": "integer"}}
        for n in range(1, levels + 1):
            fields = {k: {**v, "$ref": f"#/$defs/t{n - 1}"} for k, v in pair.items()}
            types[f"t{n}"] = {"type": "object", "properties": fields}
        parameters = {"properties": {"tree": {"$ref": f"#/$defs/t{levels}"}}, "$defs": types}
        return Router(Fixed()).describe(Tool("plant", parameters=parameters))

    assert '{"left": {"left": int, "right": int}, "right": {"left": int' in described(2)
    assert len(described(14)) < 3 * len(described(7))
