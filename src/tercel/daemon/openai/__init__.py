"""The routes of OpenAI's APIs: chat completions and Responses."""

from tercel.daemon.openai import _completions, _responses

ROUTERS = (_completions.router, _responses.router)

__all__: list[str] = []
