"""A small local model answers questions about time with the tools of a published MCP server.

It needs the "mcp" extra and `pip install mcp-server-time`. The first run downloads the model.
"""

import argparse
import sys

from tercel import Agent, TercelError
from tercel.mcp import MCPTools

SERVERS = {"mcpServers": {"time": {"command": sys.executable, "args": ["-m", "mcp_server_time"]}}}
REQUESTS = ["What time is it in Asia/Tokyo?", "Convert 16:30 from Asia/Tokyo to Asia/Kolkata."]


def main(args: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("requests", nargs="*", metavar="REQUEST", default=REQUESTS)
    parser.add_argument("--model", metavar="SPEC", help="another model than the default")
    options = parser.parse_args(args)
    failures = 0
    with MCPTools(SERVERS) as tools:
        print(f"Tools: {', '.join(tool.name for tool in tools)}")
        agent = Agent(tools, model=options.model)
        for request in options.requests:
            print(f"\n> {request}", flush=True)
            result = agent.run(request)
            for call in result.calls:
                print(call.name, call.arguments)
            print(result.error or result.text)
            failures += result.status == "error"
    return 1 if failures else 0


if __name__ == "__main__":
    try:
        sys.exit(main())
    except TercelError as error:
        sys.exit(str(error))
