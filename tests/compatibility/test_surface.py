"""What a program written against a release may use is still there, and takes what it took."""

import pytest

from tests.compatibility import surface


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
