"""What the five frameworks' connectors do alike, beyond the contract."""

import ast
import asyncio
import json
import logging
import os
import re
import sys
from pathlib import Path

import pytest

from tercel import Agent, Atom, Limits, Router, TercelConfigError, TercelError, connectors, orbital
from tercel.connectors._inputs import Arrival, as_model
from tercel.guards import BlockingTurn, read_call
from tercel.testing import ScriptedBackend

NAMES = [f"{name}Connector" for name in ("PydanticAI", "LangChain", "OpenAIAgents", "MAF", "ADK")]


@pytest.fixture(params=NAMES)
def connector(request):
    return getattr(connectors, request.param)


@pytest.mark.parametrize("spec", ["hf:acme/tiny", "ollama:qwen", "openai:qwen@http://127.0.0.1:1"])
def test_a_spec_is_never_taken_for_the_name_of_a_hosted_model(connector, spec):
    assert type(connector(spec).model).__name__ == "TercelModel"


@pytest.mark.parametrize("folder", ["tuned", "models/tuned"])
@pytest.mark.parametrize("weights", ["model.safetensors", "tuned-Q8_0.GGUF"])
def test_nor_is_a_models_folder_by_its_relative_path(
    connector, folder, weights, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    Path(folder).mkdir(parents=True)
    Path(folder, weights).touch()
    assert type(connector(folder).model).__name__ == "TercelModel"


def test_a_folder_with_no_model_does_not_take_the_frameworks_name(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("gpt-5").mkdir()
    Path("gpt-5", "scores.json").touch()
    assert as_model("gpt-5", lambda _: None) == "gpt-5"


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


def test_a_turn_that_was_saved_with_no_pause_id_is_resumed_once(tmp_path, monkeypatch):
    def refund(name: str, euros: int) -> None: ...

    monkeypatch.setenv("TERCEL_DATA", str(tmp_path))
    sample = Path(__file__).parent.parent / "compatibility/samples/paused-run-1.json"
    saved = json.loads(sample.read_bytes())["turn"]
    calls = list(map(read_call, saved["proposed"]))

    async def resume():
        engine = Agent([refund], model=ScriptedBackend([])).engine
        turn = connectors.GuardedTurn.resume(engine, saved)
        step = await turn.check(calls, (), answers={calls[0].id: True})
        return step.decisions[calls[0].id].kind

    assert asyncio.run(resume()) == "run"
    with pytest.raises(TercelConfigError, match="E_RESUMED"):
        asyncio.run(resume())


def test_making_models_and_agents_changes_no_setting_of_the_process(connector, monkeypatch):
    """But for the Agents SDK's runner, which has no other hook, and passes other agents on."""
    packages = ("pydantic_ai", "langchain", "langgraph", "agents", "agent_framework", "google.adk")
    monkeypatch.setattr("pydantic_ai.BANNER_ENABLED", True)

    def settings():
        modules = [one for name, one in list(sys.modules.items()) if name.startswith(packages)]
        values = {
            (module.__name__, name): value
            for module in modules
            for name, value in vars(module).items()
            if isinstance(value, bool | int | float | str | None) and name != "DEFAULT_AGENT_RUNNER"
        }
        return values | {"environ": dict(os.environ), "handlers": list(logging.root.handlers)}

    before = settings()
    Atom(name="a", instructions="", connector=connector(ScriptedBackend([]))).build()
    after = settings()
    assert [key for key in before if after.get(key) != before[key]] == []


def test_only_a_connectors_internals_use_what_is_private_to_another():
    found, folder = [], Path(connectors.__file__).parent
    shared = (folder / "_inputs.py").read_text(encoding="utf-8")
    for path in folder.glob("*/_[am]*.py"):
        tree = ast.parse(text := path.read_text(encoding="utf-8"))
        for node in ast.walk(tree):
            if isinstance(node, ast.ImportFrom) and not node.module.startswith("tercel"):
                names = [f"{node.module}.{alias.name}" for alias in node.names]
                found += [(path.name, name) for name in names if re.search(r"\._[a-z]", name, re.I)]
            elif isinstance(node, ast.Attribute) and re.match("_[a-z]", node.attr):
                is_ours = re.search(rf"def {node.attr}\(|\b{node.attr}(:|,.* =| =) ", text + shared)
                found += [] if is_ours else [(path.name, node.attr)]
    assert found == []
