"""The database that sessions and memory share: SQLite or PostgreSQL. Nothing here is public."""

from tercel.storage._database import NOT_WRITABLE as NOT_WRITABLE
from tercel.storage._database import Database as Database
from tercel.storage._database import DatabaseLike as DatabaseLike
from tercel.storage._database import data_dir as data_dir
from tercel.storage._database import is_in_memory as is_in_memory
from tercel.storage._database import open_engine as open_engine
from tercel.storage._database import prepare_sqlite as prepare_sqlite
from tercel.storage._database import private_file as private_file
from tercel.storage._database import read_url as read_url
from tercel.storage._journal import Journal as Journal
from tercel.storage._marks import drop_marks as drop_marks
from tercel.storage._marks import marks_file as marks_file
from tercel.storage._marks import put_mark as put_mark
from tercel.storage._memory import SUPERSEDES as SUPERSEDES
from tercel.storage._memory import Change as Change
from tercel.storage._memory import EdgeRow as EdgeRow
from tercel.storage._memory import MemoryStore as MemoryStore
from tercel.storage._memory import NewNode as NewNode
from tercel.storage._memory import NodeRow as NodeRow
from tercel.storage._memory import Scope as Scope
from tercel.storage._memory import batches as batches
from tercel.storage._responses import Responses as Responses
from tercel.storage._responses import StoredResponse as StoredResponse
from tercel.storage._sessions import AMOUNTS as AMOUNTS
from tercel.storage._sessions import Pause as Pause
from tercel.storage._sessions import Session as Session
from tercel.storage._sessions import Sessions as Sessions
from tercel.storage._sessions import Trace as Trace
from tercel.storage._sessions import strings_in as strings_in
from tercel.storage._terms import fold as fold
from tercel.storage._terms import key_terms as key_terms
from tercel.storage._terms import labels as labels
from tercel.storage._terms import names as names
from tercel.storage._terms import terms as terms
from tercel.storage._terms import text_of as text_of
from tercel.storage._turns import Hold as Hold
from tercel.storage._turns import HoldLostError as HoldLostError
from tercel.storage._turns import Key as Key
from tercel.storage._turns import KeyTakenError as KeyTakenError
from tercel.storage._turns import TurnRecord as TurnRecord
from tercel.storage._turns import Turns as Turns

__all__: list[str] = []
