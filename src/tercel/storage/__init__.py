"""The database that sessions and memory share: SQLite or PostgreSQL. Nothing here is public."""

__all__: list[str] = []
