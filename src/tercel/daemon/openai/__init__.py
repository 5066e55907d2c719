"""The routes of OpenAI's API."""

from tercel.daemon.openai import _completions

ROUTERS = (_completions.router,)

__all__ = ["ROUTERS"]
