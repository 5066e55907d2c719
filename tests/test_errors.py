import copy
import pickle
import re

import pytest

import tercel
from tercel import BackendError, CallError, ModelLoadError, TercelError, ToolDefinitionError


def test_an_error_prints_its_code_message_and_hint():
    assert str(CallError("E_EMPTY", "no reply.")) == "error[E_EMPTY]: no reply."
    assert str(ModelLoadError("gone.", hint="pull it.")) == (
        "error[E_MODEL_LOAD]: gone.\nhint: pull it."
    )


@pytest.mark.parametrize("kind", [TercelError, ValueError, TypeError])
def test_a_bad_tool_is_also_a_builtin_error(kind):
    assert isinstance(ToolDefinitionError("no type."), kind)


def test_a_servers_detail_is_one_short_line():
    detail = BackendError("E_BACKEND_HTTP", "a\n  b " + "c" * 500).detail

    assert (detail[:5], len(detail)) == ("a b c", 200)


@pytest.mark.parametrize("clone", [copy.copy, lambda error: pickle.loads(pickle.dumps(error))])
@pytest.mark.parametrize(
    "error",
    [
        BackendError("E_BACKEND_HTTP", "500", hint="wait."),
        CallError("E_RETRY_EXHAUSTED", "no valid reply."),
        ToolDefinitionError("too many.", code="E_LIMIT"),
    ],
)
def test_an_error_crosses_to_another_process_with_its_cause(clone, error):
    error.__cause__ = CallError("E_EMPTY", "no reply.")

    twin = clone(error)

    assert (type(twin), twin.info, twin.args) == (type(error), error.info, error.args)
    assert twin.info.cause.code == "E_EMPTY"


def test_a_missing_extra_names_a_command_that_needs_no_clone():
    hint = tercel.MissingExtraError("This", "langchain").hint

    assert re.match(r'run pip install "langchain[<>][^" ]+" "langgraph[<>][^" ]+", or ', hint)


def test_a_file_that_is_no_database_raises_a_public_error(tmp_path):
    from tercel.memory import Memory

    (tmp_path / "bad.db").write_text("These are notes, and no database.")

    with pytest.raises(tercel.StorageError, match="not a database"):
        Memory(tmp_path / "bad.db")
