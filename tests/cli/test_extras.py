"""Each way that the command line reaches an extra, without that extra."""

import json
import tomllib
from pathlib import Path

from tests.backends.stub import silent_url

__all__ = ["silent_url"]

PROJECT = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text("utf-8"))
PLAIN_INSTALL = """
import json, sys
from tercel.cli import main

class Absent:
    def find_spec(self, name, *_):
        if name in sys.argv[1].split():
            raise ModuleNotFoundError(f"No module named {name!r}", name=name)

sys.meta_path.insert(0, Absent())
for line in json.loads(sys.argv[2]):
    print("=====", file=sys.stderr)
    assert main(line.split()) in (1, 2), line
"""
PACKAGES = "mcp psycopg dbos pydantic_ai langchain langchain_core langgraph agents agent_framework"
CONNECTORS = ("adk", "langchain", "maf", "openai-agents", "pydantic-ai")


def test_a_missing_extra_names_its_install_command(folder, python, silent_url):
    database = silent_url.replace("http", "postgresql") + "/db"
    (folder / "servers.json").write_text('{"mcpServers": {}}')
    lines = {
        "mcp -t tools.py": "mcp",
        "run hi --mcp servers.json": "mcp",
        "tools --mcp servers.json": "mcp",
        "serve --port 0 --mcp servers.json": "mcp",
        f"serve --port 0 -t tools.py --db {database}": "postgres",
        f"memory list --db {database}": "postgres",
        "run hi -t with_maf.py": "maf",
    }
    for extra in CONNECTORS:
        module = extra.replace("-", "_")
        (folder / f"with_{module}.py").write_text(f"import tercel.connectors.{module}")
        lines[f"run hi --agent with_{module}.py:agent"] = extra

    done = python(PLAIN_INSTALL, f"{PACKAGES} google.adk google.genai", json.dumps(list(lines)))

    for (line, extra), said in zip(lines.items(), done.stderr.split("=====")[1:], strict=True):
        assert extra in PROJECT["project"]["optional-dependencies"]
        assert "pip install" in said, line
        assert f"[{extra}]" in said, line
