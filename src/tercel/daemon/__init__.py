"""The daemon: an agent behind the Hawk protocol and OpenAI's APIs, as an ASGI app.

The names outside `__all__` are for the commands that serve HTTP.
"""

from tercel.daemon._app import create_app
from tercel.daemon._http import ApiError as ApiError
from tercel.daemon._middleware import Access as Access
from tercel.daemon._server import Server
from tercel.daemon._server import listen as listen
from tercel.daemon._server import run as run
from tercel.daemon._server import stopping_on_signals as stopping_on_signals

__all__ = ["Server", "create_app"]
