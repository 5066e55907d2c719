import json

import pytest

from tercel import TercelConfigError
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


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "cp1252"])
def test_a_file_is_read_as_editors_save_it(local, tmp_path, encoding):
    text = json.dumps(export_of("Zoë’s café"), indent=2, ensure_ascii=False)
    (path := tmp_path / "m.json").write_text(text, encoding, newline="\r\n")
    local.import_(path)

    assert contents(local.browse()) == ["Zoë’s café"]
