"""What the five frameworks' connectors do alike, beyond the contract."""

import pytest

from tercel import Atom, Limits, Router, TercelConfigError, TercelError, connectors, orbital
from tercel.connectors._shared import Arrival, as_model
from tercel.guards import BlockingTurn
from tercel.testing import ScriptedBackend

NAMES = [f"{name}Connector" for name in ("PydanticAI", "LangChain", "OpenAIAgents", "MAF", "ADK")]


@pytest.fixture(params=NAMES)
def connector(request):
    return getattr(connectors, request.param)


@pytest.mark.parametrize("spec", ["hf:acme/tiny", "ollama:qwen", "openai:qwen@http://127.0.0.1:1"])
def test_a_spec_is_never_taken_for_the_name_of_a_hosted_model(connector, spec):
    assert type(connector(spec).model).__name__ == "TercelModel"


@pytest.mark.parametrize(
    ("model", "options", "cause"),
    [(" ", {}, "name is empty"), (7, {}, "not 7"), (None, {"hue": 1}, '"hue" is not an option')],
)
def test_a_mistake_has_the_same_words(connector, model, options, cause):
    with pytest.raises(TercelConfigError, match=cause):
        connector(model, **options)


@pytest.mark.parametrize("name", ["gpt-5", "openai/gpt-5", "ft:gpt-4:acme", "openai:gpt-5"])
def test_any_other_text_is_the_frameworks_name(name):
    assert as_model(name, lambda _: None, owns_openai=True) == name


@pytest.mark.parametrize(
    ("is_stored", "replaced"),
    [
        (False, ["user", "assistant", "system", "*", "system"]),
        (True, ["assistant", "system", "*", "system"]),
    ],
)
def test_one_message_stands_in_for_the_new_ones(is_stored, replaced):
    roles = ["user", "assistant", "user", "system", "user", "system"]
    assert Arrival(roles, str, is_stored=is_stored).replaced("*") == replaced


def test_a_message_past_the_models_limit_reaches_no_orbital(connector):
    seen, router = [], Router(ScriptedBackend([]), limits=Limits(max_request_bytes=10))
    made = connector(router)
    atom = Atom(name="a", instructions="", connector=made, input_orbitals=[orbital(seen.append)])
    engine = atom.create_engine()
    with pytest.raises(TercelError, match="E_LIMIT"):
        BlockingTurn(engine, engine.start_turn()).input("é" * 6, ())
    assert (seen, made.model.router) == ([], router)
