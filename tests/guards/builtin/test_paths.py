import json
from pathlib import Path

import pytest

from tercel import TercelConfigError, Tool
from tercel.guards import PathOrbital

OUTSIDE, INVALID = "path_outside_folder", "path_invalid"


def read(path: str = "note.txt") -> str:
    """Read."""
    return Path(path).read_text()


def pack(files: list[str], into: str | None = None) -> list:
    """Pack."""
    return [files, into]


@pytest.fixture
def folder(tmp_path, monkeypatch):
    home = tmp_path.resolve()
    for name in ("work/sub", "work-old"):
        (home / name).mkdir(parents=True)
    (home / "work/note.txt").write_text("inside")
    for name in ("note.txt", "work-old/note.txt"):
        (home / name).write_text("outside")
    for link, target in {"out": home, "in": "note.txt", "loop": "loop", "new": "../new"}.items():
        (home / "work" / link).symlink_to(target)
    monkeypatch.chdir(home)
    for name in ("HOME", "USERPROFILE"):
        monkeypatch.setenv(name, str(home))
    return home / "work"


@pytest.mark.parametrize(
    "path", ["note.txt", "sub/../note.txt", "~/work/note.txt", "{}/note.txt", "out/work/note.txt"]
)
def test_the_tool_opens_the_path_that_was_judged(run, folder, path):
    call = f"[read(path={path.format(folder)!r})]"

    (made,) = run(call, tools=[read], call_orbitals=[PathOrbital("work")]).calls

    assert (made.result, made.arguments) == ("inside", {"path": str(folder / "note.txt")})


@pytest.mark.parametrize("path", ["in", "out/work/in"])
def test_deleting_a_link_leaves_its_target(run, folder, path):
    def delete(path: Path) -> None:
        """Delete a file."""
        path.unlink()

    run(f"[delete(path={path!r})]", tools=[delete], call_orbitals=[PathOrbital("work")])

    assert ((folder / "in").is_symlink(), (folder / "note.txt").exists()) == (False, True)


@pytest.mark.parametrize(
    ("path", "reasons"),
    [
        ("../note.txt", {OUTSIDE}),
        ("missing/../../note.txt", {OUTSIDE}),
        ("{}/../note.txt", {OUTSIDE}),
        ("{}-old/note.txt", {OUTSIDE}),
        ("~/note.txt", {OUTSIDE}),
        ("out/note.txt", {OUTSIDE}),
        ("new", {OUTSIDE}),
        ("loop/../out/note.txt", {OUTSIDE, INVALID}),  # Python 3.13 resolves past the loop.
        ("note.txt\0.png", {INVALID}),
        pytest.param("a/" * 3000, {INVALID}, id="long"),
    ],
)
def test_a_path_that_leaves_the_folder_is_blocked(run, folder, path, reasons):
    call = json.dumps([{"name": "read", "arguments": {"path": path.format(folder)}}])

    result = run(call, tools=[read], call_orbitals=[PathOrbital(folder)])

    assert (result.status, result.calls[0].result) == ("blocked", None)
    assert result.report.calls[0].reason in reasons


def test_an_omitted_path_is_judged_by_its_default(run, folder):
    def peek(path: Path = Path("../note.txt")) -> str:
        """Peek."""
        return "ran"

    result = run("[read(), peek()]", tools=[read, peek], call_orbitals=[PathOrbital(folder)])

    assert [call.result for call in result.calls] == ["inside", None]


def test_a_default_that_the_schema_does_not_show_is_not_trusted(run, folder):
    schema = {"name": "read", "parameters": {"properties": {"path": {"type": "string"}}}}
    tools = [Tool.from_schema(schema, lambda path="..": path)]

    result = run("[read()]", tools=tools, call_orbitals=[PathOrbital(folder)])

    assert result.report.calls[0].reason == "path_missing"


def test_each_path_of_each_named_argument_is_judged(run, folder):
    guard = PathOrbital(folder, arguments=["files", "into"], optional=True)
    calls = "[pack(files=['a']), pack(files=['a', '../b']), pack(files=[], into='..'), read()]"

    result = run(calls, tools=[pack, read], call_orbitals=[guard])

    assert [one.result for one in result.calls] == [
        [[str(folder / "a")], None],
        None,
        None,
        "outside",
    ]


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"folder": "missing"}, "no folder"),
        ({"folder": ""}, "no folder"),
        ({"folder": None}, "a path"),
        ({"folder": ".", "arguments": "path"}, "list of names"),
    ],
)
def test_a_bad_setting_is_named(folder, settings, cause):
    with pytest.raises(TercelConfigError, match=cause):
        PathOrbital(**settings)


@pytest.mark.parametrize(
    ("given", "received"),
    [
        ("a/../b/c.txt", "b/c.txt"),
        ("{}/c.txt", "c.txt"),
        ("{}", "."),
        ("./~", "{}/~"),
        ("-rf", "{}/-rf"),
    ],
)
def test_a_relative_path_keeps_the_folder_out_of_the_history(run, tmp_path, given, received):
    def echo(path: str) -> str:
        return path

    guard = PathOrbital(tmp_path, relative=True)

    result = run(f"[echo(path={given.format(tmp_path)!r})]", tools=[echo], call_orbitals=[guard])

    received = received.format(tmp_path.resolve())
    assert (result.text, result.messages[1].calls[0].arguments) == (received, {"path": received})
