"""The protocol and the HTTP conventions that tercel's clients and its daemon share.

Nothing here is public: `tercel.client` exports the protocol's types.
"""

__all__: list[str] = []
