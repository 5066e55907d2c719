"""A path that the model joins from a folder in the instructions and names in the request."""

import pytest

from tercel import Message, Tool
from tercel.routing.ground import passages, request_start, trace_call
from tests.routing.tracing import TEXT, TODAY, trace


def ground(request, path, name="read_file", description="", parameter="path"):
    schema = {"properties": {parameter: TEXT}, "required": [parameter]}
    tool = Tool(name, description, parameters=schema, side_effects=False)
    conversation = [Message("system", "The files are in /home/sam."), Message("user", request)]
    found = passages(conversation, request_start(conversation), TODAY)
    traced = trace_call(tool, {parameter: path}, {}, found, (), lambda *_: False)
    return traced.arguments.get(parameter)


@pytest.mark.parametrize(
    ("text", "written", "right"),
    [
        ("Show todo.txt", "/home/sam/todo.txt", "/home/sam/todo.txt"),
        ("Show a.txt in notes", "/home/sam/notes/a.txt", "/home/sam/notes/a.txt"),
        ("Show logs/sync.log", "/home/sam/sync.log", "/home/sam/logs/sync.log"),
        ("Show logs/sync.log", "/home/sam", "/home/sam/logs/sync.log"),
        ("Show the budget in notes", "/home/sam/notes", None),
        ("Show todo.txt", "/home/sam/secrets/keys.pem", None),
        ("Show a.txt in old, not new/a.txt", "/home/sam/old/a.txt", "/home/sam/old/a.txt"),
        ("Show a.txt in drafts/old", "/home/sam/a.txt", None),
        ("Show a.txt in /home/sa", "/home/sam/a.txt", None),
        ("Show a.txt in /home/sam", "/home/sam/../a.txt", None),
    ],
)
def test_only_names_that_were_given_are_joined(text, written, right):
    assert ground(text, written) == right


def test_a_tool_for_folders_takes_one():
    assert ground("What is in notes?", "/home/sam/notes", "list_directory") == "/home/sam/notes"


@pytest.mark.parametrize(
    ("description", "right"),
    [
        ("The pattern is a glob. Use '**/*.ext' for subfolders.", "**/*.pdf"),
        ("Search the text of **/*.py.", "*.pdf"),
    ],
)
def test_a_glob_looks_in_subfolders_where_the_tool_says_how(description, right):
    assert ground("Find *.pdf", "*.pdf", "search", description, "pattern") == right


@pytest.mark.parametrize(
    ("written", "is_kept"),
    [({"oldText": "milk", "newText": ""}, True), ({"name": "milk", "email": ""}, False)],
)
def test_an_empty_field_stands_only_as_a_replacement(written, is_kept):
    schema = {"type": "object", "properties": dict.fromkeys(written, TEXT), "required": [*written]}

    assert bool(trace("Drop the milk", {"edit": written}, edit=schema).arguments) == is_kept
