import sqlite3
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest
import sqlalchemy as sa

from tercel import TercelConfigError
from tercel.memory import CycleError, Memory, NotFoundError
from tercel.memory._vectors import STORED
from tercel.storage import Database
from tests.memory.doubles import contents, export_of


def test_a_node_keeps_its_fields_and_is_stored_once(memory):
    fields = {"summary": "Indents", "project": "shop", "session": "s", "agent": "a"}
    node = memory.remember("Use tabs", "convention", tags="style, go,", **fields)

    assert (node.content, node.type, node.tags) == ("Use tabs", "convention", ("style", "go"))
    assert {name: getattr(node, name) for name in fields} == fields
    assert memory.remember("Use tabs", "convention", tags=["style", "go"], **fields) == node
    assert memory.recall("style").nodes == memory.browse().nodes == [node]


@pytest.mark.parametrize(
    ("wrong", "cause"),
    [
        ({"content": " "}, "content is empty"),
        ({"content": "x" * 20_001}, "E_LIMIT"),
        ({"tags": [1]}, "tags must be"),
        ({"scope": ""}, "scope is empty"),
        ({"supersedes": "nothing"}, "no node 'nothing'"),
    ],
)
def test_a_refused_node_leaves_nothing(local, wrong, cause):
    with pytest.raises(TercelConfigError, match=cause):
        local.remember(**{"content": "x", **wrong})
    assert local.scopes() == {}


def test_only_acyclic_types_refuse_a_cycle(memory):
    memory.import_(export_of("a", "b", "c"))
    for kind in ("part_of", "depends_on"):
        edge = memory.link("n0", "n1", kind)
        memory.link("n1", "n2", kind)

    assert memory.link("n0", "n1", "depends_on") == edge
    assert memory.link("n2", "n0", "depends_on") in memory.subgraph("n0").edges
    with pytest.raises(CycleError, match="from n0 to n2"):
        memory.link("n2", "n0", "part_of")
    with pytest.raises(CycleError, match="itself"):
        memory.link("n0", "n0")
    memory.unlink(memory.link("n0", "n1", "part_of").id)
    assert memory.link("n2", "n0", "part_of").type == "part_of"


def test_of_two_links_at_once_that_make_a_cycle_one_is_refused(memory, other):
    memory.import_(export_of(*map(str, range(40))))
    barrier = threading.Barrier(2, timeout=120)

    def link(side):
        made = 0
        for n in range(0, 40, 2):
            barrier.wait()
            try:
                (memory, other)[side].link(f"n{n + side}", f"n{n + 1 - side}", "led_to")
            except CycleError:
                continue
            made += 1
        return made

    with ThreadPoolExecutor(2) as pool:
        assert sum(pool.map(link, (0, 1))) == 20


def test_slices_are_bounded(memory):
    memory.import_(export_of(*"abcde", edges=[(n, "touches", 0) for n in range(1, 5)]))

    around, last = memory.subgraph("n1", limit=3), memory.browse(offset=3, limit=2)
    assert (contents(around)[:2], len(around.edges), around.truncated) == (["b", "a"], 2, True)
    assert (contents(last), last.truncated) == (["b", "a"], False)


def test_a_forgotten_node_never_comes_back(memory):
    memory.import_(export_of("alpha", "bravo", "delta", edges=[(0, "led_to", 1), (1, "led_to", 2)]))
    older = memory.export()
    memory.forget("n1")
    memory.forget("n1")

    assert memory.import_(older).nodes == 0
    assert contents(memory.recall("bravo")) == []
    assert contents(memory.recall("alpha")) == contents(memory.subgraph("n0")) == ["alpha"]
    assert contents(memory.browse()) == ["delta", "alpha"]
    assert "bravo" not in str(memory.export())
    for reach in (lambda: memory.subgraph("n1"), lambda: memory.link("n0", "n1")):
        with pytest.raises(NotFoundError):
            reach()


def test_erasing_leaves_no_row_with_a_trace(memory, database_url):
    node = memory.remember("zanzibar", summary="zanzibar", project="zanzibar")
    memory.forget(node.id)
    memory.forget(node.id, erase=True)

    with Database(database_url) as database, database.read() as connection:
        for table in ("text", "tokens", "vectors"):
            assert connection.scalar(sa.text(f"SELECT count(*) FROM tercel_memory_{table}")) == 0
        left = sa.text("SELECT digest, type, project, data FROM tercel_memory_nodes")
        assert connection.execute(left).all() == [(None,) * 4]


def test_erasing_leaves_no_trace_in_the_files(tmp_path, encoder):
    def traces():
        data = b"".join(file.read_bytes() for file in tmp_path.iterdir())
        return [mark in data for mark in marks]

    with Memory(tmp_path / "m.db", encoder=encoder) as memory:
        node = memory.remember("zanzibar quokka")
        with memory._store.read(memory.scope) as scope:
            token = scope.text.token("zanzibar")[4:].encode()  # FTS5 shares prefixes.
        marks = [b"zanzibar", token, encoder.encode([node.content]).astype(STORED).tobytes()]
        memory.import_(export_of(*(f"filler {n}" for n in range(300))))
        with closing(sqlite3.connect(tmp_path / "m.db")) as bystander:
            bystander.executescript(  # A copy in a free page.
                "PRAGMA secure_delete = OFF; CREATE TABLE t AS SELECT * FROM tercel_memory_nodes;"
                "DROP TABLE t"
            )
            assert traces() == [True] * 3
            memory.forget(node.id, erase=True)

            assert traces() == [False] * 3
        assert len(memory.recall("filler").nodes) == 10


def test_scopes_are_apart_in_every_operation(memory):
    memory.import_(export_of("Ada's car", "garage", edges=[(0, "touches", 1)]), scope="ada")
    before = memory.export(scope="ada")
    own = memory.remember("Bob's car", scope="bob")

    assert memory.recall("car", scope="bob").nodes == memory.browse(scope="bob").nodes == [own]
    assert memory.recall("car").nodes == memory.export()["nodes"] == []
    for reach in (
        lambda: memory.subgraph("n0", scope="bob"),
        lambda: memory.forget("n0", erase=True, scope="bob"),
        lambda: memory.link(own.id, "n0", scope="bob"),
        lambda: memory.unlink(before["edges"][0]["id"], scope="bob"),
        lambda: memory.remember("x", supersedes="n0", scope="bob"),
    ):
        with pytest.raises(NotFoundError):
            reach()
    assert memory.remember("Ada's car", scope="bob").id != "n0"
    memory.import_(export_of(forgotten=["n0"]), scope="bob")
    memory.forget_all(scope="bob", erase=True)
    assert (memory.export(scope="ada"), memory.scopes()) == (before, {"ada": 2})
