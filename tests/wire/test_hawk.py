import pytest
from pydantic import ValidationError

from tercel.wire.hawk import (
    ApprovalRequest,
    ChatRequest,
    Message,
    SessionDetail,
    SessionSummary,
    ToolCall,
    is_valid_id,
)


def test_null_is_absent_and_unknown_fields_are_ignored():
    request = ChatRequest.model_validate({"prompt": None, "model": None, "autonomy": 2, "new": 1})

    assert request.model_dump() == {"prompt": "", "autonomy": "2"}


@pytest.mark.parametrize("arguments", ["", " ", "null", "{}", None, {}])
def test_every_way_to_write_no_arguments(arguments):
    assert ToolCall(name="uptime", arguments=arguments).arguments == {}


def test_a_null_inside_arguments_stays():
    assert ToolCall(name="f", arguments='{"tag": null}').model_dump()["arguments"] == {"tag": None}


@pytest.mark.parametrize("arguments", ["[1]", '{"private', 7])
def test_other_arguments_are_refused_and_not_quoted(arguments):
    with pytest.raises(ValidationError, match="arguments") as caught:
        ToolCall(name="f", arguments=arguments)

    assert "private" not in str(caught.value)


def test_calls_with_no_id_get_distinct_ones():
    calls = [ToolCall(name="f", **given) for given in ({}, {"id": None}, {"id": ""}, {"id": ""})]

    assert len({call.id for call in calls} - {""}) == 4


@pytest.mark.parametrize("field", ["tool_result", "tool_results"])
def test_results_are_read_under_either_name_and_written_under_both(field):
    written = Message.model_validate({"role": "tool", field: [{"tool_call_id": "c"}]}).model_dump()

    results = [{"tool_use_id": "c", "content": "", "is_error": False}]
    assert written["tool_result"] == written["tool_results"] == results


def test_a_time_is_always_written_with_a_zone():
    session = SessionSummary(id="s", created_at="2030-01-02T03:04:05")

    assert session.model_dump(mode="json")["created_at"] == "2030-01-02T03:04:05Z"


@pytest.mark.parametrize("approved", ["yes", 1, None])
def test_only_true_approves(approved):
    with pytest.raises(ValidationError):
        ApprovalRequest(approved=approved)


def test_ids_are_safe_in_a_path():
    assert all(map(is_valid_id, ["a", "daemon-0f", "A._-", "a" * 128]))
    assert not any(map(is_valid_id, ["", ".", "..", "a/b", "a\n", "é", "a" * 129, None]))


def test_what_the_backends_use_loads_no_pydantic(python):
    modules = "import tercel.wire"

    assert python(f"import sys; {modules}; print('pydantic' in sys.modules)").stdout == "False\n"


def test_another_daemons_session_needs_no_name_or_metadata():
    assert SessionSummary.model_validate({"id": "s"}).name == ""
    assert SessionDetail.model_validate({"id": "s", "metadata": None}).metadata == {}
