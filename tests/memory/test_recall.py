import pytest

from benchmarks import memory as benchmark
from tercel import ModelLoadError, TercelConfigError
from tercel.memory import Memory
from tests.memory.doubles import WordEncoder, contents, export_of


def test_recall_joins_words_meaning_and_edges(memory):
    memory.import_(
        export_of(
            *("The car is blue", "Bay B7", "Gate opens early", "Keys hang inside", "Tea is hot"),
            edges=[(0, "relates_to", 2), (3, "part_of", 2)],
        )
    )

    assert contents(memory.recall("b7")) == ["Bay B7"]
    assert contents(memory.recall("automobile", depth=0)) == ["The car is blue"]
    assert contents(memory.recall("automobile", depth=1))[1:] == ["Gate opens early"]
    found = memory.recall("automobile")
    assert [node.id for node in found.nodes] == ["n0", "n2", "n3"]
    assert {(edge.from_id, edge.to_id) for edge in found.edges} == {("n0", "n2"), ("n3", "n2")}
    assert memory.recall("automobile", limit=1).truncated


def test_a_superseded_fact_gives_way_through_a_chain(memory):
    first = memory.remember("Lives in Oslo")
    second = memory.remember("Moved to Bergen", supersedes=first.id)
    third = memory.remember("Now at Bodø", supersedes=second.id)
    memory.link(memory.remember("Likes skiing").id, first.id)

    assert contents(memory.recall("Oslo")) == ["Now at Bodø"]
    assert contents(memory.recall("skiing")) == ["Likes skiing", "Now at Bodø"]
    assert [n.superseded for n in memory.subgraph(third.id).nodes] == [False, True, True]
    memory.forget(second.id)
    assert contents(memory.recall("Oslo")) == ["Now at Bodø"]
    memory.forget(third.id)
    assert contents(memory.recall("Oslo")) == []


def test_many_versions_of_one_fact_do_not_crowd_out_another(memory):
    versions = [f"budget {n}" for n in range(90)]
    chain = [(n + 1, "supersedes", n) for n in range(89)]
    memory.import_(export_of(*versions, "budget talks start next month", edges=chain))

    assert contents(memory.recall("budget")) == ["budget 89", "budget talks start next month"]


def test_type_and_project_filter_before_the_limit(memory):
    memory.remember("cache entries expire slowly under load", "bug", project="shop")
    memory.import_(export_of(*(f"cache {n}" for n in range(80))))

    for only in ({"type": "bug"}, {"project": "shop"}):
        assert [node.type for node in memory.recall("cache", **only).nodes] == ["bug"]
        assert [node.type for node in memory.browse(**only).nodes] == ["bug"]


def test_an_old_node_is_found_by_common_words_together(memory, encoder):
    encoder.is_down = True
    memory.import_(export_of("red fox", *(f"{w} {n}" for n in range(650) for w in ("red", "fox"))))

    assert contents(memory.recall("red fox"))[0] == "red fox"
    assert len(memory.recall("red").nodes) == 10


def test_any_text_is_safe_to_store_and_to_ask(memory, encoder):
    texts = ['"a" OR b* NEAR(c', "it's x:* & !y | z", "nul\0byte", "lone \ud800 half", "%_\\ --;w"]
    memory.import_(export_of(*texts))

    for text in texts:
        assert contents(memory.recall(text))[0] == text
    for query in ["", " ", '"', "\0", "\udfff", "-", "AND", "🙂", "x" * 2**20, "q r " * 2**18]:
        assert memory.recall(query, depth=0).warning is None


@pytest.mark.parametrize(
    ("content", "query"),
    [
        ("我住在北京的胡同里", "北京"),
        ("猫が好きです", "猫"),
        ("서울에서 삽니다", "서울"),
        ("Zoë lives in Málaga", "MALAGA"),
        ("See INC-4821", "inc4821"),
        ("Deploying is frozen", "deploys"),
        ("Will has the van", "Where is Will parked?"),
    ],
)
def test_words_match_across_forms_and_scripts(local, encoder, content, query):
    encoder.is_down = True
    local.import_(export_of(content, "東 부산 where is something else"))

    assert contents(local.recall(query)) == [content]


def test_without_an_encoder_nothing_is_lost(memory, other, encoder, caplog):
    encoder.is_down = True
    memory.remember("The car is blue")
    found = memory.recall("blue")

    assert contents(found) == ["The car is blue"]
    assert "the hub cannot be reached" in found.warning
    assert [record.getMessage() for record in caplog.records] == [found.warning]
    assert encoder.calls == 1
    with pytest.raises(ModelLoadError):
        memory.reindex()
    assert contents(other.recall("automobile")) == ["The car is blue"]


def test_another_encoder_gets_vectors_of_its_own(memory, database_url):
    memory.import_(export_of("The car is blue", *(f"filler {n}" for n in range(69))))

    with Memory(database_url, encoder=WordEncoder("other", 300)) as changed:
        assert "6 memories have no vector from other" in changed.recall("automobile").warning
        assert changed.reindex() == 6
        assert contents(changed.recall("automobile")) == ["The car is blue"]
    assert memory.reindex() == 0


def test_a_cache_notices_what_others_write_and_forget(memory, other):
    memory.remember("Tea is hot")
    assert contents(memory.recall("automobile")) == []

    node = other.remember("The car is blue")
    assert contents(memory.recall("automobile")) == ["The car is blue"]
    other.forget(node.id)
    assert contents(memory.recall("automobile")) == []


def test_another_process_is_seen(memory, database_url, python):
    old = memory.remember("The car is blue")
    assert memory.recall("automobile").nodes == [old]

    source = """
        import sys
        from tercel.memory import Memory
        from tests.memory.doubles import WordEncoder
        memory = Memory(sys.argv[1], encoder=WordEncoder())
        memory.forget(sys.argv[2])
        memory.remember("The car is sold")
    """
    python(source, database_url, old.id)

    assert contents(memory.recall("automobile")) == ["The car is sold"]


@pytest.mark.parametrize(
    "wrong", [{"query": None}, {"limit": 0}, {"limit": 1001}, {"depth": -1}, {"type": "idea"}]
)
def test_a_wrong_argument_is_named(local, wrong):
    with pytest.raises(TercelConfigError, match=next(iter(wrong))):
        local.recall(**{"query": "x", **wrong})


@pytest.mark.model
def test_the_defaults_need_nothing_else(tmp_path, monkeypatch):
    monkeypatch.setenv("TERCEL_DATA", str(tmp_path))
    with Memory() as memory:
        memory.remember("The standup is at nine")
        memory.remember("I am allergic to cashews")

        assert contents(memory.recall("Which nuts must she avoid?"))[0].endswith("cashews")


@pytest.mark.model
def test_the_benchmark_runs(capsys):
    benchmark.main(["quality", "--split", "tune"])
    benchmark.main(["speed", "--split", "tune", "--nodes", "300"])

    assert capsys.readouterr().out.count("| Vectors alone") == 3


def test_a_hub_does_not_crowd_out_the_neighbours_of_another_match(memory):
    spokes = [(0, "touches", n) for n in range(3, 150)]
    texts = ["cache list of odds and ends", "cache", "Redis", *map(str, range(3, 150))]
    memory.import_(export_of(*texts, edges=[*spokes, (1, "touches", 2)]))

    assert "Redis" in contents(memory.recall("cache", limit=3))
