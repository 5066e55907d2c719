"""The database that sessions and memory share: SQLite or PostgreSQL. Nothing here is public."""

from tercel.storage._database import (
    NOT_WRITABLE,
    Database,
    DatabaseLike,
    data_dir,
    is_in_memory,
    open_engine,
    prepare_sqlite,
    private_file,
    read_url,
)
from tercel.storage._journal import Journal
from tercel.storage._marks import drop_marks, marks_file, put_mark
from tercel.storage._memory import (
    SUPERSEDES,
    Change,
    EdgeRow,
    MemoryStore,
    NewNode,
    NodeRow,
    Scope,
    batches,
)
from tercel.storage._responses import Responses, StoredResponse
from tercel.storage._sessions import AMOUNTS, Pause, Session, Sessions, Trace, strings_in
from tercel.storage._terms import fold, key_terms, labels, names, terms, text_of
from tercel.storage._turns import Hold, HoldLostError, Key, KeyTakenError, TurnRecord, Turns

__all__ = [
    "AMOUNTS",
    "NOT_WRITABLE",
    "SUPERSEDES",
    "Change",
    "Database",
    "DatabaseLike",
    "EdgeRow",
    "Hold",
    "HoldLostError",
    "Journal",
    "Key",
    "KeyTakenError",
    "MemoryStore",
    "NewNode",
    "NodeRow",
    "Pause",
    "Responses",
    "Scope",
    "Session",
    "Sessions",
    "StoredResponse",
    "Trace",
    "TurnRecord",
    "Turns",
    "batches",
    "data_dir",
    "drop_marks",
    "fold",
    "is_in_memory",
    "key_terms",
    "labels",
    "marks_file",
    "names",
    "open_engine",
    "prepare_sqlite",
    "private_file",
    "put_mark",
    "read_url",
    "strings_in",
    "terms",
    "text_of",
]
