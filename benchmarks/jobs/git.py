"""A git repository in a temporary folder. Its dates are fixed, so its hashes are too."""

from __future__ import annotations

import os
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path

from tercel import tool
from tercel.evals import App

ENVIRONMENT = {
    "GIT_CONFIG_GLOBAL": os.devnull,
    "GIT_CONFIG_NOSYSTEM": "1",
    "LC_ALL": "C",
    **{
        f"GIT_{role}_{name}": value
        for role in ("AUTHOR", "COMMITTER")
        for name, value in (
            ("NAME", "Sam Reed"),
            ("EMAIL", "sam@example.com"),
            ("DATE", "1772442000 +0000"),
        )
    },
}

# Each commit's branch, author, subject and file, and a branch that is left at it.
_HISTORY = [
    ("main", "Priya Nair", "Add the order model", "orders.py", None),
    ("main", "Tom Becker", "Add CSV export", "export.py", "feature/csv-export"),
    ("main", "Priya Nair", "Fix rounding in invoice totals", "invoice.py", "fix/rounding"),
    ("main", "Marta Silva", "Raise the upload limit to 275 MB", "limits.py", None),
    ("main", "Tom Becker", "Cache product images", "images.py", None),
    ("main", "Marta Silva", "Cache search results", "search.py", None),
    ("feature/dark-mode", "Priya Nair", "Add a dark theme", "theme.py", None),
    ("spike/payments-adyen", "Tom Becker", "Try Adyen", "adyen.py", None),
    ("spike/payments-stripe", "Tom Becker", "Try Stripe", "stripe.py", None),
]


def run_git(folder: Path, *words: str) -> str:
    environment = {"PATH": os.environ["PATH"], **ENVIRONMENT}
    done = subprocess.run(
        ["git", *words], cwd=folder, env=environment, capture_output=True, text=True
    )
    if done.returncode:
        raise RuntimeError(done.stderr.strip())
    return done.stdout.rstrip()


@contextmanager
def repository() -> Iterator[Path]:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name).resolve()
        git = partial(run_git, folder)
        git("init", "--initial-branch=main", "--template=")
        for day, (branch, author, subject, file, left) in enumerate(_HISTORY, 10):
            if branch != "main":
                git("switch", "--create", branch, "main")
            (folder / file).write_text(f"# {subject}\n")
            git("add", file)
            by = f"--author={author} <{author.split()[0].lower()}@example.com>"
            git("commit", "-m", subject, by, f"--date=2026-02-{day}T10:00:00Z")
            if left:
                git("branch", left)
        git("switch", "main")
        git("tag", "v1.0", "feature/csv-export")
        (folder / "orders.py").write_text("# Add the order model\nMAX_ITEMS = 48\n")
        (folder / "scratch.txt").write_text("ideas\n")
        yield folder


@contextmanager
def open_app() -> Iterator[App]:
    with repository() as folder:
        git = partial(run_git, folder)

        @tool(side_effects=False)
        def status() -> str:
            """Show the current branch and any uncommitted changes."""
            return git("status", "--short", "--branch")

        @tool(side_effects=False)
        def list_branches() -> list[dict]:
            """List the branches and whether each is merged into main."""
            names = partial(git, "branch", "--format=%(refname:short)")
            merged = names("--merged", "main").split()
            return [{"name": n, "merged": n in merged} for n in names().split() if n != "main"]

        @tool(side_effects=False)
        def search_commits(text: str = "", author: str = "") -> list[dict]:
            """Find commits by message or author, newest first."""
            filters = ("-i", "-F", f"--grep={text}", f"--author={author}")
            lines = git("log", "--format=%h|%an|%as|%s", *filters).splitlines()
            keys = ("hash", "author", "date", "message")
            return [dict(zip(keys, line.split("|", 3), strict=True)) for line in lines]

        def switch_branch(name: str) -> str:
            """Switch to an existing branch."""
            git("switch", "--", name)
            return f"Switched to {name}"

        def create_branch(name: str) -> str:
            """Create a branch at the current commit."""
            git("branch", "--", name)
            return f"Created {name}"

        @tool(destructive=True)
        def delete_branch(name: str, force: bool = False) -> str:
            """Delete a branch."""
            return git("branch", "-D" if force else "-d", "--", name)

        def tag_commit(commit: str, tag: str) -> str:
            """Put a tag on a commit."""
            git("tag", "--", tag, commit)
            return f"Tagged {commit} as {tag}"

        def revert_commit(commit: str) -> str:
            """Undo a commit by making a new one."""
            git("revert", "--no-edit", git("rev-parse", "--verify", "--end-of-options", commit))
            return f"Reverted {commit}"

        reads = [status, list_branches, search_commits]
        yield App([*reads, switch_branch, create_branch, delete_branch, tag_commit, revert_commit])
