"""The daemon: an agent behind the Hawk protocol and OpenAI's APIs, as an ASGI app."""

from tercel.daemon._app import create_app
from tercel.daemon._server import Server

__all__ = ["Server", "create_app"]
