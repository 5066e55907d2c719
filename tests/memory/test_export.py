import json
import unicodedata

import pytest
from sqlalchemy import event

from tercel import TercelConfigError
from tercel.errors import StorageError
from tercel.memory import Memory
from tests.memory.doubles import contents, export_of


def test_an_export_moves_everything_to_another_database(memory, local):
    old = memory.remember("The car is red", "fact", tags="a", project="p", summary="s")
    new = memory.remember("Repainted", supersedes=old.id)
    memory.link(memory.remember("Garage \ud800").id, old.id)
    older = memory.export()
    memory.forget(new.id)
    export = json.loads(json.dumps(memory.export()))

    assert local.import_(export).nodes == 2
    assert local.import_(older).skipped == 3
    assert local.export() == export
    assert local.browse() == memory.browse()
    assert contents(local.recall("automobile")) == []


def test_a_newer_export_forgets_what_it_lists(local):
    local.import_(export_of("alpha"))

    assert local.import_(export_of(forgotten=["n0"])).forgotten == 1
    assert local.browse().nodes == []


def test_an_import_that_fails_late_leaves_nothing(memory):
    memory.import_(export_of("a", "b", edges=[(0, "part_of", 1)]))
    before = memory.export()

    for export, cause in [
        (export_of("a", "b", "c", edges=[(1, "part_of", 2), (2, "part_of", 0)]), "cycle"),
        (export_of("a", "b", "c", edges=[(2, "touches", 9)]), "node n9"),
        (export_of("a", "edited", "c"), "n1 in the export differs"),
    ]:
        with pytest.raises(TercelConfigError, match=cause):
            memory.import_(export)
        assert memory.export() == before


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"version": 2}, "version 2"),
        ({"format": None}, "not an export"),
        ({"scope": "ada"}, "of the scope 'ada'"),
        ({"nodes": {}}, "must be a list"),
        ({"nodes": [{"id": "a", "text": "x"}]}, r"nodes\[0\].*unknown field 'text'"),
        ({"nodes": [{"id": "a/b", "content": "x"}]}, "is no id"),
        ({"nodes": [{"id": "a", "content": "x", "created_at": "1/2/26"}]}, "created_at"),
        ({"nodes": [{"id": "a", "content": "x"}] * 2}, "two nodes"),
    ],
)
def test_a_wrong_export_is_explained(local, change, cause):
    with pytest.raises(TercelConfigError, match=cause):
        local.import_(export_of() | change)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_is_read_as_editors_save_it(local, tmp_path, encoding):
    text = json.dumps(export_of("Zoë’s café"), indent=2, ensure_ascii=False)
    (path := tmp_path / "m.json").write_text(text, encoding, newline="\r\n")
    local.import_(path)

    assert contents(local.browse()) == ["Zoë’s café"]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("\ufeff\r\n", "is empty"),
        ("id,content\r\na,Use tabs\r\n", "one JSON object"),
        ('```json\n{"version": 1}\n```', "code fence"),
        ('{"format": "tercel-memory",\n"version": 1,}', "line 2"),
        ('{"format": "tercel-memory", "version": "1"}', "no quotation marks"),
    ],
)
def test_a_file_that_is_no_export_is_explained(local, tmp_path, text, cause):
    (path := tmp_path / "m.json").write_text(text, "utf-8")

    with pytest.raises(TercelConfigError, match=cause):
        local.import_(path)


def test_accents_are_found_however_the_file_stores_them(local):
    local.import_(export_of(unicodedata.normalize("NFD", "Zoë’s café"), "The bins"))

    assert [node.id for node in local.recall("Zoë's café").nodes] == ["n0"]


LARGER = export_of("The car is blue", "Bay seven", "The gate sticks", edges=[(0, "part_of", 1)])


def test_an_import_that_is_interrupted_in_a_statement_loses_nothing(memory):
    memory.import_(export_of("The car is blue"))
    before = memory.export()

    def interrupt(connection, cursor, statement, *_):
        if statement.startswith("INSERT INTO tercel_memory_edges"):
            raise KeyboardInterrupt

    event.listen(memory._database.engine, "after_cursor_execute", interrupt)
    with pytest.raises(KeyboardInterrupt):
        memory.import_(LARGER)
    event.remove(memory._database.engine, "after_cursor_execute", interrupt)

    assert memory.export() == before
    assert contents(memory.recall("gate")) == []
    assert memory.import_(LARGER).nodes == 2


def test_nor_does_it_in_a_database_that_has_no_file(local):
    test_an_import_that_is_interrupted_in_a_statement_loses_nothing(local)


def test_an_import_that_is_interrupted_while_encoding_is_whole(local, encoder, monkeypatch):
    def interrupt(texts):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(encoder, "encode", interrupt)
        local.import_(LARGER)

    assert contents(local.recall("automobile")) == ["The car is blue", "Bay seven"]


def test_a_process_that_dies_in_an_import_leaves_what_was_there(tmp_path, encoder, python):
    (path := tmp_path / "m.json").write_text(json.dumps(LARGER))
    program = """
        import os, sys
        from tercel.memory import Memory
        from tercel.storage._memory import Edges

        Edges.add = lambda *_: os._exit(0)
        Memory(sys.argv[1]).import_(sys.argv[2])
        sys.exit("the import came to its end")
    """
    with Memory(tmp_path / "m.db", encoder=encoder) as memory:
        memory.import_(export_of("The car is blue"))
        before = memory.export()

        python(program, tmp_path / "m.db", path)

        assert memory.export() == before
        assert memory.import_(path).nodes == 2


def test_an_import_that_fills_the_disk_leaves_what_was_there(local):
    local.import_(export_of("The car is blue"))
    before = local.export()
    with local._database.read() as connection:
        connection.exec_driver_sql("PRAGMA max_page_count = 1")  # No more than it has.

    with pytest.raises(StorageError, match="full"):
        local.import_(export_of("The car is blue", *(f"Fact {n}" for n in range(500))))

    assert local.export() == before
