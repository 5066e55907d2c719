"""End to end: the example, on the published `mcp-server-time`."""

import runpy
from pathlib import Path

import pytest

EXAMPLE = str(Path(__file__).parents[2] / "examples" / "mcp_time.py")


@pytest.mark.thorough
@pytest.mark.usefixtures("default_model")
def test_the_default_model_uses_a_published_server(capsys):
    code = runpy.run_path(EXAMPLE)["main"]([])

    _, now, converted = capsys.readouterr().out.split("\n> ")
    assert "get_current_time {'timezone': 'Asia/Tokyo'}" in now and "+09:00" in now
    assert "convert_time" in converted and "T13:00:00+05:30" in converted
    assert code == 0
