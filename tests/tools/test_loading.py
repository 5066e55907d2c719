import json
import sys

import pytest

from tercel.errors import TercelConfigError
from tercel.tools import load_tools

FUNCTIONS = """
import functools
from os.path import join
from tercel.tools import Tool, tool

def first(): ...
@functools.cache
def second(): ...
def _private(): ...
class Helper: ...
alias = first
"""
MARKED = FUNCTIONS + "@tool\ndef third(): ...\nfourth = Tool('fourth')\n"


@pytest.fixture
def write(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))

    def write(text, name="tools.py", encoding="utf-8"):
        (tmp_path / name).write_text(text, encoding)
        return tmp_path / name

    return write


@pytest.mark.parametrize(
    ("source", "names"),
    [
        (FUNCTIONS, ["first", "second"]),
        (MARKED, ["third", "fourth"]),
        (MARKED + "TOOLS = [second, {'name': 'fifth'}]", ["second", "fifth"]),
        ("\ufeffdef a(): ...\nif __name__ == '__main__': raise SystemExit", ["a"]),
    ],
    ids=["public", "marked", "listed", "script"],
)
def test_a_file_offers_its_list_or_its_marked_or_its_public_functions(write, source, names):
    assert [tool.name for tool in load_tools(write(source))] == names


def test_siblings_and_dataclasses_work(write, run):
    write("RATE = 2", "tercel_test_rates.py")
    write("FEE = 1", "fees.py")
    file = write(
        "from __future__ import annotations\n"
        "from dataclasses import dataclass\n"
        "from .fees import FEE\n"
        "@dataclass\n"
        "class Box:\n"
        "    kg: int\n"
        "def price(box: Box):\n"
        "    from tercel_test_rates import RATE\n"
        "    return box.kg * RATE + FEE\n"
    )

    assert run(*load_tools(str(file)), {"box": {"kg": 3}}).result == 7


def test_a_file_named_like_a_standard_module_does_not_replace_it(write, run):
    file = write("import colorsys\ndef third(): return colorsys.ONE_THIRD", "colorsys.py")

    assert run(*load_tools(file)).result == 1 / 3


def test_an_edited_file_is_read_again(write):
    assert [load_tools(write(f"def {name}(): ..."))[0].name for name in "ab"] == ["a", "b"]


@pytest.mark.parametrize(
    ("name", "text", "said"),
    [
        ("tools.py", "\ndef broken(:", "tools.py, line 2: SyntaxError"),
        ("tools.py", "\n\n1 / 0", "tools.py, line 3: ZeroDivisionError: division by zero"),
        ("tools.py", "import tercel_test_absent", "line 1: ModuleNotFoundError"),
        ("tools.py", "raise SystemExit(2)", "line 1: SystemExit: 2"),
        ("tools.py", "\ndef nap(mins): ...", 'line 2: tool "nap" has no type for "mins"'),
        ("tools.py", "x = 1", "tools.py has no tools"),
        ("tools.py", "TOOLS = print", "TOOLS must be a list"),
        ("tools.json", '[\n{"name": }]', "tools.json, line 2: invalid JSON"),
        ("tools.json", "[1]", "tools.json must hold"),
    ],
)
def test_a_broken_file_is_reported_with_its_name_line_and_cause(write, name, text, said):
    with pytest.raises(TercelConfigError, match=said):
        load_tools(write(text, name))


@pytest.mark.parametrize("name", ["absent.py", "."])
def test_a_missing_file_or_a_folder_is_a_config_error(tmp_path, name):
    with pytest.raises(TercelConfigError, match="cannot read tools"):
        load_tools(tmp_path / name)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("wrap", [lambda s: s, lambda s: [s], lambda s: {"tools": [s]}])
def test_a_json_file_loads_in_any_usual_encoding(write, encoding, wrap):
    text = json.dumps(wrap({"name": "météo"}), ensure_ascii=False)

    assert [tool.name for tool in load_tools(write(text, "tools.json", encoding))] == ["météo"]


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize(
    ("first", "encoding"),
    [
        ("", "utf-8"),
        ("", "utf-8-sig"),
        ("# -*- coding: utf-8 -*-\n", "utf-8-sig"),
        ("#!/usr/bin/env python\n# coding: cp1252\n", "cp1252"),
    ],
)
def test_a_python_file_reads_the_same_however_it_was_saved(write, first, encoding, newline):
    file = write("")
    source = f'{first}def météo(jours: int):\n    """Du soleil,\n    à 5 €."""\n'
    file.write_text(source, encoding, newline=newline)

    (tool,) = load_tools(file)

    assert (tool.name, tool.description) == ("météo", "Du soleil,\nà 5 €.")


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16"])
def test_a_file_that_python_cannot_decode_names_the_cure(write, encoding):
    with pytest.raises(TercelConfigError, match=r"save (it|the file) as UTF-8"):
        load_tools(write('def f():\n    "Météo"', encoding=encoding))
