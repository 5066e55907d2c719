"""Install tercel as a user does, in empty environments outside the checkout, and use it there.

Each of the given Pythons gets a wheel and a git URL, with the newest dependencies and with the
oldest that pyproject.toml allows and that have a wheel for it. The git URL has what is committed.
"""

from __future__ import annotations

import argparse
import itertools
import json
import os
import re
import subprocess
import sys
import tempfile
import tomllib
import urllib.request
from pathlib import Path

from uv import find_uv_bin

ROOT = Path(__file__).resolve().parent.parent
SOURCES = ("wheel", "git")
VERSIONS = {"newest": "highest", "oldest": "lowest-direct"}
TOOLS = '''
def add(a: int, b: int) -> int:
    """Add two whole numbers."""
    return a + b
'''


def run(*command: object, cwd: Path = ROOT) -> str:
    done = subprocess.run(list(map(str, command)), cwd=cwd, capture_output=True, encoding="utf-8")
    if done.returncode:
        sys.exit(f"{' '.join(done.args)} failed:\n{done.stdout}{done.stderr}")
    return done.stdout


def uv(*arguments: object) -> str:
    return run(find_uv_bin(), "--quiet", "--system-certs", *arguments)


def install(folder: Path, python: str, package: str, versions: str) -> Path:
    """Make the environment, and return its `tercel` command."""
    uv("venv", "--python", python, folder)
    # Only what is asked for by name counts as direct, and so gets its lower bound.
    project = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"]
    options = ("--python", folder, "--resolution", VERSIONS[versions])
    uv("pip", "install", *options, "--only-binary", ":all:", *project["dependencies"])
    uv("pip", "install", "--python", folder, package)
    return folder / ("Scripts" if os.name == "nt" else "bin") / "tercel"


def check_run(tercel: Path, home: Path) -> None:
    printed = run(tercel, "run", "What is 19 plus 23?", "--tools", "tools.py", "--json", cwd=home)
    if [call["result"] for call in json.loads(printed)["calls"]] != [42]:
        sys.exit(f"tercel run gave {printed}")


def check_serve(tercel: Path, home: Path) -> None:
    command = [tercel, "serve", "--tools", "tools.py", "--port", "0"]
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with subprocess.Popen(
        command, cwd=home, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, encoding="utf-8"
    ) as daemon:
        try:
            said = ""
            for line in daemon.stdout or ():
                said += line
                if link := re.search(r"(http://127\.0\.0\.1:\d+)/#key=(\S+)", line):
                    break
            else:
                sys.exit(f"tercel serve printed no link:\n{said}")
            page = opener.open(link[1], timeout=60).read().decode()
            assets = re.findall(r'(?:src|href)="/?([^":]+\.(?:js|css))"', page)
            if not assets or not all(opener.open(f"{link[1]}/{a}").read() for a in assets):
                sys.exit(f"the page has no scripts or styles:\n{page}")
            body = json.dumps({"prompt": "What is 19 plus 23?"}).encode()
            headers = {"Authorization": f"Bearer {link[2]}"}
            request = urllib.request.Request(f"{link[1]}/v1/chat", body, headers)
            reply = json.load(opener.open(request, timeout=600))
            if [call["result"] for call in reply["calls"]] != [42]:
                sys.exit(f"the daemon gave {reply}")
        finally:
            daemon.terminate()


def check_missing_extra(tercel: Path, home: Path) -> None:
    command = [tercel, "mcp", "--tools", "tools.py"]
    done = subprocess.run(command, cwd=home, capture_output=True, encoding="utf-8", input="")
    if "pip install" not in done.stderr or "[mcp]" not in done.stderr:
        sys.exit(f"a missing extra does not name its install command:\n{done.stderr}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pythons", nargs="*", default=[sys.executable], metavar="PYTHON")
    parser.add_argument("--source", choices=SOURCES, help="only this one")
    parser.add_argument("--versions", choices=VERSIONS, help="only these")
    options = parser.parse_args()
    sources = [options.source] if options.source else SOURCES
    ages = [options.versions] if options.versions else VERSIONS
    with tempfile.TemporaryDirectory() as folder:
        home = Path(folder)
        os.environ.update(TERCEL_DATA=str(home / "data"), HAWK_STATE_DIR=str(home / "state"))
        (home / "tools.py").write_text(TOOLS, encoding="utf-8")
        uv("build", "--out-dir", home / "dist")  # The wheel is made from the source archive.
        packages = {"wheel": str(next(home.glob("dist/*.whl"))), "git": f"git+{ROOT.as_uri()}"}
        for number, (python, source, age) in enumerate(
            itertools.product(options.pythons, sources, ages)
        ):
            tercel = install(home / f"venv{number}", python, packages[source], age)
            for check in (check_run, check_serve, check_missing_extra):
                check(tercel, home)
            print(f"{run(python, '--version').strip()}, {source}, {age} dependencies: works")


if __name__ == "__main__":
    main()
