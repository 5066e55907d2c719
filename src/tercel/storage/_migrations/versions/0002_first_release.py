"""The tables of the first release. A new database is made from `_tables.py`, not from here."""

revision = "0002"
down_revision = None
