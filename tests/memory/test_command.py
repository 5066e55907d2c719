import json

import pytest

from tercel.cli import main


@pytest.fixture
def run(tmp_path, monkeypatch, capsys, encoder):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("TERCEL_DATA", str(tmp_path))
    monkeypatch.setattr("tercel.memory._memory.default_encoder", lambda: encoder)

    def run(*words, code=0):
        status, (out, err) = main(["memory", *words]), capsys.readouterr()
        assert status == code, err
        return json.loads(out) if "--json" in words else (err if code else out).strip()

    return run


def test_facts_are_stored_linked_found_and_forgotten(run):
    car, bay = run("remember", "The car is blue"), run("remember", "Bay 7", "--type", "fact")
    edge = run("link", car, bay, "--type", "part_of")

    assert [node["id"] for node in run("recall", "automobile", "--json")["nodes"]] == [car, bay]
    assert edge in run("subgraph", bay)
    assert "E_CYCLE" in run("link", bay, car, "--type", "part_of", code=2)
    run("unlink", edge)
    run("forget", car, "--erase")
    assert run("list").splitlines()[1:] == [f"{bay}  fact  Bay 7"]
    assert run("reindex", "--json") == {"encoded": 0}


def test_a_scope_moves_through_a_file(run):
    run("remember", "Zoë \udc80", "--scope", "ada")
    run("export", "ada.json", "--scope", "ada")

    assert "of the scope 'ada'" in run("import", "ada.json", "--db", "new.db", code=2)
    assert run("import", "ada.json", "--db", "new.db", "--scope", "ada", "--json")["nodes"] == 1
    assert run("export", "--db", "new.db", "--scope", "ada") == run("export", "--scope", "ada")
    assert "--scope" in run("forget", "--all", code=2)
    run("forget", "--all", "--scope", "ada")
    assert run("scopes", "--json") == {"scopes": {}}


def test_a_blank_variable_names_no_database_but_a_blank_flag_is_a_mistake(run, monkeypatch):
    run("remember", "Bay 7")
    monkeypatch.setenv("TERCEL_DB", " ")

    assert run("scopes", "--json") == {"scopes": {"project": 1}}
    assert "E_CONFIG" in run("scopes", "--db", " ", code=2)
