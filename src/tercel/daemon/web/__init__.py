"""The web page: its files, and the routes that serve them."""

from tercel.daemon.web._routes import WEB_FILES, router

__all__ = ["WEB_FILES", "router"]
