"""Finding a path that the model has joined from a folder and the names of the conversation."""

from __future__ import annotations

import json
import re
from dataclasses import replace

from tercel.routing.english import split_name
from tercel.routing.ground._evidence import Passage, Span
from tercel.routing.ground._parameters import Parameter
from tercel.routing.ground._trace import Search, Trace

_ROOTED = re.compile(r"[/~]|[A-Za-z]:[/\\]")
_SEPARATOR = re.compile(r"[/\\]")
_FILE = re.compile(r"[^*]*\w\.\w+")
_ANY_DEPTH = "**/"


def find_path(value: str, search: Search) -> Trace | None:
    """A folder that the conversation has been about, and below it only names that it gives."""
    if not _ROOTED.match(value) or _whole(value, search.request):
        return None
    request, path = search.request, value.rstrip("/\\")
    ends = [*(match.start() for match in _SEPARATOR.finditer(path, 1)), len(path)]
    folder = next((path[:end] for end in reversed(ends) if _is_known(path[:end], search)), "")
    named = {request.text[slice(*span)]: span for span in (*request.codes, *request.quotes)}
    free = {text: span for text, span in named.items() if not _is_claimed(text, value, search)}
    names, parts = _SEPARATOR.split(path[len(folder) :])[1:], _slashed(path)
    if ".." in names:
        return Trace(value, "nowhere")
    files = [text for text in free if _FILE.fullmatch(text) and not _ROOTED.match(text)]
    if any(_SEPARATOR.search(t) and t not in files and _slashed(t) not in parts for t in free):
        return None  # The request has a folder of its own.
    is_for_a_file = "file" in split_name(search.tool.name).lower().split()
    if not names:  # The model stopped at the folder, though a file is meant.
        files *= is_for_a_file and not _FILE.fullmatch(path)
    else:  # Or it left out a folder that the request gives, or made one up.
        files *= request.text.count(names[-1]) == 1
        files = [t for t in files if _SEPARATOR.split(t)[1:][-1:] == names[-1:]]
    if len(files) == 1 and not (folder and path.endswith(files[0])):
        separator = "\\" if "\\" in folder else "/"
        return Trace.at((folder and folder + separator) + files[0], request, free[files[0]])
    found = [_named(name, search) for name in names]
    if not (folder and found and all(found) and (last := found[-1])):
        return None
    # To act on a folder, where a file in it is meant, is far worse than to look or to ask.
    is_vague = is_for_a_file and last.source == "request" and names[-1] not in named
    return (
        Trace(value, "nowhere") if is_vague and "." not in names[-1] else replace(last, value=value)
    )


def at_any_depth(pattern: str, parameter: Parameter, search: Search) -> str:
    """A glob with no folder, for a search that would take it to mean the top folder alone."""
    about = f"{search.tool.description} {parameter.description}"
    programs = [one.name for one in search.parameters if one.is_program]
    is_glob = programs == [parameter.name] and _ANY_DEPTH in about and "glob" in about.lower()
    is_due = is_glob and not (search.tool.side_effects or _SEPARATOR.search(pattern))
    return _ANY_DEPTH * is_due + pattern


def _slashed(path: str) -> str:
    return "/".join(["", *filter(None, _SEPARATOR.split(path)), ""])


def _is_known(folder: str, search: Search) -> bool:
    return any(_whole(folder, passage) for passage in search.passages)


def _whole(path: str, passage: Passage) -> bool:
    spellings = "|".join(map(re.escape, (path, json.dumps(path, ensure_ascii=False)[1:-1])))
    return bool(re.search(rf"(?<![\w/\\.~-])(?:{spellings})[/\\]?(?![\w/\\-]|\.\w)", passage.text))


def _is_claimed(text: str, value: str, search: Search) -> bool:
    return any(other.endswith(text) for other in search.other_texts(value))


def _named(name: str, search: Search) -> Trace | None:
    pattern = re.compile(rf"(?<![\w.-]){re.escape(name)}(?![\w-]|\.\w)")
    for passage in search.present if name.strip(".") else ():
        places: list[Span] = [match.span() for match in pattern.finditer(passage.text)]
        if places:
            return Trace.at(name, passage, search.freshest(passage, places))
    return None
