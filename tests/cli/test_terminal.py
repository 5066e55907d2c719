import io
import re
import sys
from contextlib import ExitStack

import pytest

from tercel import ErrorInfo
from tercel.cli._terminal import Terminal, printable

ODD = "[bold]a[/nothing] :smile: \x1b[2J\x9b\r\u202e\udcff"
SHOWN = r"[bold]a[/nothing] :smile: \x1b[2J\x9b\r\u202e\udcff"


class Screen(io.StringIO):
    def isatty(self):
        return True

    @property
    def text(self):
        return re.sub(r"\x1b\[[\d;]*m", "", self.getvalue())


@pytest.fixture
def screen():
    return Screen()


@pytest.fixture
def terminal(screen, monkeypatch):
    monkeypatch.setenv("TERM", "xterm")
    with monkeypatch.context() as patch:
        patch.setattr(sys, "stdout", screen)
        patch.setattr(sys, "stderr", screen)
        return Terminal(ExitStack())


@pytest.mark.parametrize(
    "show",
    [
        lambda terminal: terminal.write(ODD),
        lambda terminal: terminal.print(ODD, "bold"),
        lambda terminal: terminal.note(ODD),
        lambda terminal: terminal.status(ODD),
        lambda terminal: terminal.fail(ErrorInfo("E_X", ODD)),
        lambda terminal: terminal.print_table(["A"], [[ODD]]),
    ],
)
def test_markup_and_escapes_are_shown_rather_than_obeyed(terminal, screen, show):
    show(terminal)
    assert SHOWN in screen.text


def test_ordinary_text_of_any_script_is_untouched():
    text = "a\tb\nGrüße 東京 שלום 👩\u200d🔬"
    assert printable(text) == text


def test_windows_line_ends_are_line_ends():
    assert printable("a\r\nb") == "a\nb"


def test_status_is_wiped_by_the_result(terminal, screen):
    terminal.status("Loading")
    terminal.print("42")
    assert screen.text == f"Loading...\r\r{' ' * 10}\r42\n"


def test_note_does_not_land_in_the_middle_of_an_answer(terminal, screen):
    terminal.write("Let me see")
    terminal.note("> add()")
    assert screen.text == "Let me see\n> add()\n"


def test_escapes_in_a_result_do_not_pass_through_a_pipe(tercel, script):
    script('[echo(text="\\u001b[31m[red]x")]')
    outcome = tercel("run", "Echo", "-t", "tools.py")
    assert outcome.out == "\\x1b[31m[red]x\n"
    assert "\x1b" not in outcome.err
