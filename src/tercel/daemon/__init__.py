"""The daemon: an agent behind the Hawk protocol, as an ASGI app."""

from tercel.daemon._app import create_app

__all__ = ["create_app"]
