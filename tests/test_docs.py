"""The manual's examples print what they say, and its links lead somewhere."""

import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted(ROOT.glob("docs/**/*.md"))]
LINKING = [*PAGES, ROOT / "fuzz/README.md", *sorted(ROOT.glob("benchmarks/**/README.md"))]
BLOCK = re.compile(r"^```python\n(.*?)^```", re.DOTALL | re.MULTILINE)
OUTPUT = re.compile(r"# => (.*)")
LINK = re.compile(r"\]\((?!https?:)([^)#\s]*)(?:#([^)]*))?\)")
NEED_A_MODEL = ("README.md", "routing.md", "tutorial.md", "writing-tools.md")
ON_DEFAULT_MODEL = [pytest.mark.model, pytest.mark.slow]


def examples(page):
    """The blocks that state an outcome. Those of one page build on one another."""
    blocks = BLOCK.findall(page.read_text(encoding="utf-8"))
    return [block for block in blocks if OUTPUT.search(block) or "assert " in block]


@pytest.mark.parametrize(
    "page",
    [
        pytest.param(page, id=page.name, marks=ON_DEFAULT_MODEL * (page.name in NEED_A_MODEL))
        for page in PAGES
        if examples(page)
    ],
)
def test_examples_print_what_they_say(page, capsys, tmp_path, monkeypatch, request):
    if page.name in NEED_A_MODEL:
        request.getfixturevalue("default_model")
    monkeypatch.chdir(tmp_path)
    namespace = {"__name__": "__main__"}
    for block in examples(page):
        exec(compile(block, page.name, "exec", dont_inherit=True), namespace)
        assert capsys.readouterr().out.splitlines() == OUTPUT.findall(block)


@pytest.mark.parametrize("page", LINKING, ids=lambda page: page.relative_to(ROOT).as_posix())
def test_links_lead_to_files_and_headings(page):
    prose = re.sub(r"```.*?```", "", page.read_text(encoding="utf-8"), flags=re.DOTALL)
    broken = []
    for path, anchor in LINK.findall(prose):
        target = page.parent / path if path else page
        if not target.exists() or (anchor and anchor not in anchors(target)):
            broken.append(f"{path}#{anchor}")
    assert broken == []


def test_the_files_that_contributing_names_exist():
    named = re.findall(r"`([\w./]+\.(?:py|toml))`", (ROOT / "CONTRIBUTING.md").read_text("utf-8"))
    source = ROOT / "src" / "tercel"

    assert named
    assert [name for name in named if not ((ROOT / name).exists() or any(source.rglob(name)))] == []


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(encoding="utf-8"), re.MULTILINE)
    return [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]
