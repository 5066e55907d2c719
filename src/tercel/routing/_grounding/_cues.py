"""Words of the request that are still free to stand for a value."""

from __future__ import annotations

from tercel.routing._grounding._evidence import Word
from tercel.routing._grounding._find_text import find_words
from tercel.routing._grounding._parameters import Parameter
from tercel.routing._grounding._trace import Search, Trace
from tercel.routing._words import akin, stems

_FLAG_FILLER = stems("include show use enable get return whether true false default flag set")


def spare_words(search: Search) -> list[Word]:
    """The request's words that neither name the tool nor have been used for a value."""
    return [
        word
        for word in search.request.words
        if word.meaningful
        and search.is_free(word.start, word.end)
        and not any(akin(word.stem, own) for own in search.own_words)
    ]


def mentioned_choices(parameter: Parameter, search: Search) -> list[Trace]:
    """The parameter's choices that the request names, in words not used for anything else."""
    named = (c for c in parameter.choices if isinstance(c, str) and stems(c))
    traces = (find_words(choice, search.request, search) for choice in named)
    return [t for t in traces if t and all(search.is_free(*span) for span in t.spans)]


def flag_cue(parameter: Parameter, search: Search) -> Word | None:
    """A word of the request that brings up what a flag is about."""
    about = (parameter.label | stems(parameter.description)) - _FLAG_FILLER
    label = parameter.label - _FLAG_FILLER
    words = spare_words(search)
    cues = (w for topic in (label, about) for w in words if any(akin(w.stem, s) for s in topic))
    return next(cues, None)
