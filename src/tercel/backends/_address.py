"""`Address` lives in `tercel.wire._address`. Only `tercel.mcp` still imports it from here."""

from tercel.wire._address import Address

__all__ = ["Address"]
