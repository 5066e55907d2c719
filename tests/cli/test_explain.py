import pytest

from tests.routing.doubles import Fixed, Words

RUN = ("run", "Add the numbers 19 and twenty-three", "--tools", "tools.py", "--min-confidence", "0")
dry_or_not = pytest.mark.parametrize("flags", [(), ("--dry-run",)])


@pytest.fixture(autouse=True)
def model(tercel, script, monkeypatch):
    monkeypatch.setattr("tercel.routing._router.default_encoder", Words)
    script(backend=Fixed("[add(a=19, b=23)]"))


@dry_or_not
def test_the_explanation_goes_to_stderr(tercel, flags):
    outcome = tercel(*RUN, "--explain", *flags)

    assert (outcome.code, outcome.out) == (0, "add(a=19, b=23)\n" if flags else "42\n")
    for expected in ("shortlist: add", "b=23: from the request ('twenty-three')", "confidence: "):
        assert expected in outcome.err


@dry_or_not
def test_under_json_the_explanation_is_data(tercel, flags):
    outcome = tercel(*RUN, "--explain", "--json", *flags)

    explanation = outcome.json["explanation"] if flags else outcome.json["explanations"][0]
    assert [value["source"] for value in explanation["calls"][0]["values"]] == ["request"] * 2
    assert "shortlist" not in outcome.err


def test_nothing_is_explained_unasked(tercel):
    assert tercel(*RUN).err == "> add(a=19, b=23)\n"


def test_a_scripted_model_has_no_confidence_to_show(tercel, script):
    script("[add(a=19, b=23)]")

    assert "confidence: unknown" in tercel(*RUN, "--explain").err
