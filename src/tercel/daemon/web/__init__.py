"""The web page: its files, and the routes that serve them."""

from tercel.daemon.web._routes import WEB_FILES as WEB_FILES
from tercel.daemon.web._routes import router as router

__all__: list[str] = []
