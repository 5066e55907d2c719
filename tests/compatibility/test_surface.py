"""What a program written against a release may use is still there, and takes what it took."""

import inspect
import re
import sys

import pytest

from tercel.tracing import Span
from tests.compatibility import names, surface


def section(page, heading):
    text = (surface.ROOT / "docs" / f"{page}.md").read_text(encoding="utf-8")
    return text.partition(heading)[2].partition("\n#")[0]


@pytest.fixture(scope="module")
def current():
    return surface.current()


def test_nothing_that_was_released_is_gone(current):
    assert surface.breaks(surface.pinned(), current) == []


def test_whatever_is_new_is_pinned(current):
    unpinned = sorted(set(current) - set(surface.pinned()))

    assert unpinned == [], "make it private, or run: python -m tests.compatibility.surface"


def test_every_variable_and_code_is_in_the_manual(current):
    pages = {p.stem: p.read_text(encoding="utf-8") for p in surface.ROOT.glob("docs/**/*.md")}
    texts = {"variable": pages["settings"], "code": "".join(pages.values())}
    named = (line.split() for line in current if line.startswith(("variable ", "code ")))

    assert [name for kind, name in named if f"`{name}`" not in texts[kind]] == []


@pytest.mark.parametrize(
    ("kind", "heading", "row"),
    [("code", "## Errors", r"\| \d.*"), ("event", "| Event | Data |", r"\| `[^|]*")],
)
def test_every_code_and_event_in_the_daemons_tables_is_pinned(current, kind, heading, row):
    cells = re.findall(f"(?m)^{row}", section("daemon", heading))
    listed = {f"{kind} {name}" for name in re.findall(r"`(\w+)`", "".join(cells))}

    assert listed
    assert listed - set(current) == set()


def test_the_manual_lists_the_constructors_that_are_not_promised(current):
    table = section("architecture", "| Module | Classes |").partition("\n\n")[0]
    rows = (re.findall(r"`([\w.]+)`", row) for row in table.splitlines()[2:])
    listed = {f"{module}.{name}" for module, *classes in rows for name in classes}

    assert listed == {
        f"{module}.{name}"
        for module, classes in names.MADE_BY_TERCEL.items()
        for name in classes.split()
    }
    assert {f"name {path}" for path in listed} <= set(current)


def test_the_class_of_every_public_field_is_public():
    """Otherwise its own fields, which a program reaches all the same, would not be pinned."""
    exported = dict(names.exports(names.public_modules())).values()
    public = {value for value in exported if inspect.isclass(value) and names.is_ours(value)}
    public.add(Span)  # A turn's span is only passed on, and has no fields for a program.
    held = (
        vars(sys.modules[owner.__module__]).get(word)
        for cls in public
        for owner in filter(names.is_ours, cls.__mro__)
        for name, annotation in inspect.get_annotations(owner).items()
        if not name.startswith("_")
        for word in re.findall(r"\w+", str(annotation))
    )

    assert {one for one in held if inspect.isclass(one) and names.is_ours(one)} - public == set()


@pytest.mark.parametrize(
    "new",
    [
        "def f(a, b=..., *, c=...)",
        "def f(a=..., b=..., *, c=...)",
        "def f(a, b=..., d=..., *, c=..., e=...)",
        "def f(a, b=..., c=...)",
    ],
)
def test_a_wider_signature_is_no_break(new):
    assert surface.breaks(["def f(a, b=..., *, c=...)"], [new]) == []


@pytest.mark.parametrize(
    "new",
    [
        "def g(a, b=..., *, c=...)",
        "async def f(a, b=..., *, c=...)",
        "def f(a, b=...)",
        "def f(a, b, *, c=...)",
        "def f(x, b=..., *, c=...)",
        "def f(a, *, b=..., c=...)",
        "def f(a, /, b=..., *, c=...)",
        "def f(a, d=..., b=..., *, c=...)",
        "def f(a, b=..., *, c=..., d)",
    ],
)
def test_a_removal_a_move_or_a_new_demand_is_a_break(new):
    old = ["def f(a, b=..., *, c=...)", "flag tercel run --json"]

    assert surface.breaks(old, [new]) == old
