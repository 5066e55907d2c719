"""Apps on the official filesystem and git MCP servers, each started on a temporary folder."""

from __future__ import annotations

import json
import os
import shutil
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from benchmarks.harness import ROOT
from benchmarks.jobs import git
from tercel import TercelConfigError, Tool
from tercel.evals import App
from tercel.mcp import MCPTools

FEW_TOOLS = [
    "read_text_file",
    "list_directory",
    "search_files",
    "write_file",
    "edit_file",
    "create_directory",
    "move_file",
]

_FILES = {
    "todo.txt": "- renew passport\n- book dentist\n- call plumber\n",
    "config/app.ini": "host = localhost\nport = 8143\ndebug = true\n",
    "config/backup.ini": "enabled = false\nkeep_days = 45\n",
    "inbox/invoice-2291.txt": "From: Norte Design\nTotal: 1284.50 EUR\nStatus: paid\n",
    "inbox/invoice-2307.txt": "From: Alder Print\nTotal: 612.75 EUR\nStatus: unpaid\n",
    "inbox/scan-01.pdf": "first scan\n",
    "inbox/scan-02.pdf": "second scan\n",
    "inbox/scan-03.pdf": "third scan\n",
    "archive/invoice-2104.txt": "From: Norte Design\nTotal: 90.00 EUR\nStatus: paid\n",
    "scans/index.txt": "Scanned letters\n",
    "notes/budget-draft.md": "Travel: 3100\n",
    "notes/budget-final.md": "Travel: 2650\n",
    "notes/home/lease.md": "Deposit: 2175 EUR\nNotice: 3 months\n",
    "logs/sync.log": "09:00 started\n09:02 copied 418 files\n09:03 ERROR quota exceeded\n",
    "logs/backup.log": "02:00 started\n02:41 finished OK\n",
}


def find_program(name: str) -> str:
    folders = [*map(str, sorted(ROOT.glob(".servers/*/bin"))), os.environ["PATH"]]
    if path := shutil.which(name, path=os.pathsep.join(folders)):
        return path
    raise TercelConfigError(
        f"{name} is neither in .servers nor on PATH.", hint="see benchmarks/jobs/README.md."
    )


@contextmanager
def open_files(only: list[str] | None = None) -> Iterator[App]:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name).resolve()
        for path, text in _FILES.items():
            (folder / path).parent.mkdir(parents=True, exist_ok=True)
            (folder / path).write_text(text)

        def state() -> Iterator[str]:
            """A file's end is marked, so that a job can say that nothing follows a line."""
            for path in folder.rglob("*"):
                own = path.relative_to(folder).as_posix()
                yield f"folder {own}" if path.is_dir() else f"file {own}: {path.read_text()} (end)"

        server = {"command": find_program("mcp-server-filesystem"), "args": [str(folder)]}
        with MCPTools({"files": server | ({"includeTools": only} if only else {})}) as tools:
            yield _app(tools, state, folder, "/home/sam/docs", "The user's files are in {}.")


@contextmanager
def open_repository() -> Iterator[App]:
    with git.repository() as folder:
        run = partial(git.run_git, folder)
        (folder / "CHANGELOG.md").write_text("Version 1.1 ships on 17 April\n")
        run("add", "CHANGELOG.md")

        def state() -> list[str]:
            branches = run("branch", "--format=branch %(refname:short) at %(subject)")
            staged = [f"staged {name}" for name in run("diff", "--cached", "--name-only").split()]
            return [f"on {run('branch', '--show-current')}", *branches.splitlines(), *staged]

        server = {"command": find_program("mcp-server-git"), "args": ["--repository", str(folder)]}
        with MCPTools({"git": server | {"cwd": str(folder), "env": git.ENVIRONMENT}}) as tools:
            yield _app(tools, state, folder, "/home/sam/shop", "The user's repository is {}.")


def _app(tools: MCPTools, state: Callable[[], Any], folder: Path, alias: str, hint: str) -> App:
    """The model knows `folder` as `alias`, so that its prompts are the same on every run."""

    def aliased(tool: Tool) -> Tool:
        async def call(**arguments: Any) -> Any:
            try:
                result = await tool.function(**_replaced(arguments, alias, str(folder)))
            except Exception as error:
                error.args = _replaced(error.args, str(folder), alias)
                raise
            return _replaced(result, str(folder), alias)

        return replace(tool, function=call, _binding=None)

    # Every result of a server is untrusted, and the approval that follows is not the model's doing.
    options = {"instructions": hint.format(alias), "preapproved": [tool.name for tool in tools]}
    return App([aliased(tool) for tool in tools], state=state, options=options)


def _replaced(value: Any, old: str, new: str) -> Any:
    return json.loads(json.dumps(value).replace(old, new))
