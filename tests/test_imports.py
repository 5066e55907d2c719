import ast
import inspect
from importlib import import_module

import pytest

import tercel

HEAVY = {
    *["xllamacpp", "llguidance", "openvino", "tokenizers", "numpy", "gguf", "jinja2"],
    *["httpx2", "huggingface_hub", "http", "pydantic", "jsonschema", "rich"],
}


@pytest.fixture
def loaded_by(python):
    def loaded_by(source):
        listing = "print(*sys.modules.keys() - before)"
        return set(
            python(f"import sys; before = {{*sys.modules}}; {source}; {listing}").stdout.split()
        )

    return loaded_by


def test_importing_tercel_loads_none_of_its_parts(loaded_by):
    modules = loaded_by("import tercel")

    assert {name for name in modules if name.startswith("tercel")} == {"tercel", "tercel._lazy"}
    assert not modules & {*HEAVY, "asyncio"}


def test_an_agent_loads_no_heavy_library_before_it_is_used(loaded_by):
    assert not loaded_by("from tercel import *; import tercel.testing; Agent()") & HEAVY


def test_every_public_name_is_there():
    assert set(tercel.__all__) <= set(dir(tercel))
    nodes = ast.walk(ast.parse(inspect.getsource(tercel)))
    imports = [node for node in nodes if isinstance(node, ast.ImportFrom)]
    homes = {alias.name: node.module for node in imports for alias in node.names}
    for name in tercel.__all__:  # It is the one that a type checker is shown.
        assert getattr(tercel, name) is getattr(import_module(homes[name]), name)


def test_subpackages_are_attributes(python):
    done = python("import tercel; print(tercel.testing.ScriptedBackend.__name__)")

    assert done.stdout == "ScriptedBackend\n"


def test_a_misspelt_name_is_an_attribute_error():
    with pytest.raises(AttributeError, match="Agnet"):
        tercel.Agnet  # noqa: B018
