"""A blank variable counts as unset."""

import pytest
import typer.main

from tercel.cli._app import make_app
from tercel.cli._terminal import _styled
from tests.cli.conftest import Keyboard


def options_with_a_variable(command):
    yield from ((command, option) for option in command.params if option.envvar)
    for inner in getattr(command, "commands", {}).values():
        yield from options_with_a_variable(inner)


@pytest.mark.parametrize(("text", "value"), [(" \t", None), (" word\n", "word")])
def test_every_option_trims_its_variable(monkeypatch, text, value):
    found = list(options_with_a_variable(typer.main.get_command(make_app())))

    assert {option.envvar for _, option in found} >= {"TERCEL_DB", "TERCEL_MCP_KEY"}
    for command, option in found:
        monkeypatch.setenv(option.envvar, text)
        context = command.make_context(command.name, [], resilient_parsing=True)
        assert context.params[option.name] == value, (command.name, option.name)


@pytest.mark.parametrize(("text", "is_red"), [(" ", True), ("1", False)])
def test_a_blank_no_color_leaves_colour_on(monkeypatch, text, is_red):
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setenv("NO_COLOR", text)

    assert ("\x1b[31m" in _styled("failed", "red", Keyboard())) == is_red
