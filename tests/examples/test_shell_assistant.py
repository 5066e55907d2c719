import io

import pytest

from examples import shell_assistant
from tercel import BackendError
from tercel.testing import ScriptedBackend


@pytest.fixture
def notes(tmp_path):
    (tmp_path / "notes" / "old").mkdir(parents=True)
    (tmp_path / "notes" / "a.txt").write_text("The key is in the drawer.\n")
    (tmp_path / "private.txt").write_text("The key is under the mat.\n")
    return tmp_path / "notes"


@pytest.fixture
def talk(monkeypatch, capsys, notes):
    def run(typed, replies, *, at_terminal=False):
        backend, stdin = ScriptedBackend(replies), io.StringIO(typed)
        stdin.isatty = lambda: at_terminal
        monkeypatch.setattr("tercel.routing._router.open_backend", lambda model: backend)
        monkeypatch.setattr("sys.stdin", stdin)
        code = shell_assistant.main([str(notes)])
        return code, capsys.readouterr().out.splitlines()

    return run


def test_it_lists_reads_and_searches_without_asking(talk, notes):
    (notes / "old" / "b.txt").write_text("Café KEY\r\n", encoding="utf-16")
    replies = ["[list_files()]", "[read_file(path='a.txt')]", "[search_files(text='key')]"]

    code, out = talk("List\n\nRead\nSearch\n", replies)

    assert (code, out[:3]) == (0, ["a.txt", "old/", "The key is in the drawer."])
    assert [line.rpartition(": ")[2] for line in out[3:]] == [out[2], "Café KEY"]


def test_each_change_waits_for_its_answer(talk, notes):
    replies = [
        "[write_file(path='new/b.txt', text='milk')]",
        "[move_file(path='a.txt', destination='old')]",
        "[delete_file(path='old/a.txt')]",
        "[delete_file(path='new/b.txt')]",
    ]

    code, out = talk("Write\nyes\nMove\nY\nDelete\nno\nDelete\ny\n", replies)

    assert (code, out[4]) == (
        0,
        'Approve delete_file(path="old/a.txt")? (it has side effects) [y/n]',
    )
    assert list(notes.rglob("*.txt")) == [notes / "old" / "a.txt"]


@pytest.mark.parametrize(("typed", "code"), [("Delete\n", 1), ("Delete\nHello\nyes\n", 0)])
def test_a_question_with_no_answer_changes_nothing(talk, notes, typed, code):
    assert talk(typed, ["[delete_file(path='a.txt')]", "Hello.", "Good."])[0] == code
    assert (notes / "a.txt").exists()


@pytest.mark.parametrize(
    "call",
    [
        "read_file(path='../private.txt')",
        "read_file(path='link.txt')",
        "list_files(path='..')",
        "move_file(path='a.txt', destination='..')",
        "delete_file(path='../private.txt')",
    ],
)
def test_it_cannot_leave_the_folder(talk, notes, call):
    (notes / "link.txt").symlink_to(notes.parent / "private.txt")

    _, out = talk("Go\nSearch\n", [f"[{call}]", "[search_files(text='mat')]"])

    assert out[0].endswith("must be inside the working folder.")
    assert out[1:] == ["Nothing found."]


@pytest.mark.parametrize(
    "call", ["write_file(path='a.txt', text='x')", "move_file(path='b.txt', destination='a.txt')"]
)
def test_no_file_is_overwritten(talk, notes, call):
    (notes / "b.txt").write_text("other")

    assert talk("Go\nyes\n", [f"[{call}]"])[0] == 1
    assert "drawer" in (notes / "a.txt").read_text()


def test_a_file_cannot_steer_the_terminal(talk, notes):
    (notes / "a.txt").write_text("\x1b[2Jhello")

    assert talk("Read\n", ["[read_file(path='a.txt')]"]) == (0, ["?[2Jhello"])


def test_a_conversation_that_outgrows_the_model_starts_anew(talk):
    def reply(prompt):
        if "First" in prompt and "Second" in prompt:
            raise BackendError("E_CONTEXT_OVERFLOW", "too long")
        return "Fine."

    assert talk("First\nSecond\n", reply) == (0, ["Fine.", "Fine."])


def test_ctrl_c_at_a_terminal_stops_only_the_request(talk):
    def reply(prompt):
        if "First" in prompt:
            raise KeyboardInterrupt
        return "Fine."

    assert talk("First\nSecond\n", reply, at_terminal=True) == (0, ["> > Fine.", "> "])


def test_a_missing_folder_is_explained(capsys):
    assert shell_assistant.main(["nowhere"]) == 2
    assert "no folder 'nowhere'" in capsys.readouterr().err
