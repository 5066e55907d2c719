"""The routes of the Hawk protocol, with tercel's additions to it."""

from tercel.daemon.hawk import _chat, _memory, _sessions, _status

ROUTERS = (_chat.router, _memory.router, _sessions.router, _status.router)

__all__: list[str] = []
