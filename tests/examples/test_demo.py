import pytest

from examples import demo
from tercel import ModelLoadError
from tercel.testing import ScriptedBackend

REPLIES = [
    "[current_time()]",
    '[convert_units(value=26.2, from_unit="miles", to_unit="kilometers")]',
    '[day_of_week(day="1969-07-20")]',
    '[days_between(start="2026-03-14", end="2026-12-25")]',
    '[search_files(text="passport")]',
    '[add_todo(task="buy milk"), add_todo(task="call the dentist")]',
    "[list_todos()]",
    "Jane Austen.",
]


@pytest.fixture
def play(monkeypatch, capsys):
    def run(replies):
        backend = ScriptedBackend(replies)
        monkeypatch.setattr("tercel.routing._router.open_backend", lambda model: backend)
        return demo.main([]), capsys.readouterr().out

    return run


def test_demo_prints_each_request_call_result_and_time(play, folder):
    code, out = play(REPLIES)
    assert code == 0
    assert all(f"> {request}" in out for request in demo.REQUESTS)
    assert out.count("  time  ") == len(demo.REQUESTS)
    for words in (
        'call    day_of_week(day="1969-07-20")',
        "result  286",
        "blue drawer",
        "['buy milk', 'call the dentist']",
        "answer  Jane Austen.",
    ):
        assert words in out
    assert list(folder.parent.rglob("*")) == [folder]


def test_error_result_fails_the_demo_after_the_other_requests(play):
    code, out = play(['[mark_done(task="nothing")]', *REPLIES[1:]])
    assert code == 1
    assert "E_TOOL_EXCEPTION" in out
    assert "Jane Austen." in out


def test_model_that_cannot_load_ends_the_demo_at_once(play):
    def reply(prompt):
        raise ModelLoadError("the hub is out of reach.")

    code, out = play(reply)
    assert (code, out.count("E_MODEL_LOAD")) == (1, 1)


def test_wrong_model_is_explained(capsys):
    assert demo.main(["--model", "missing.gguf"]) == 2
    assert "missing.gguf" in capsys.readouterr().err
