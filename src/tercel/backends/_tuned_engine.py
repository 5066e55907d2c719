"""The tuned engine: greedy decoding on `Network`, in as few passes as may be.

A short pass costs little more than one token, since it waits for the weights to come from memory.
So each pass also reads drafts of what may follow, and keeps the logits after every one of their
tokens. Decoding itself stays token by token, and only finds that its next pass has been made
already. A draft therefore changes how long a reply takes, and never the reply.
"""

from __future__ import annotations

import json
from collections.abc import Generator, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any, Literal

import numpy as np
from tokenizers import Tokenizer

from tercel._machine import check_not_exiting, cpu_allowance, native_lock
from tercel._runtime import check_cancelled, holding, spawn
from tercel.backends._base import Candidate, Chunk, Request, context_overflow
from tercel.backends._control import pieces
from tercel.backends._engine import Engine, EngineSettings
from tercel.backends._kv_cache import KVCache, KVCaches, shared_length
from tercel.backends._network import Network, Segment, ov
from tercel.errors import BackendError, TercelConfigError
from tercel.messages import Usage
from tercel.models import Floats, Int8Model, TunedFiles

_MAX_PASS_TOKENS = 256
_MAX_DRAFT_TOKENS = 64
# The tokens to draft from an earlier place that ends as the text does, by the length of the match.
_QUOTED_TOKENS = {1: 1, 2: 3, 3: 5, 4: 8}
_MAX_LETTER_TOKENS = 4
_UNFINISHED = "\ufffd"


class TunedEngine(Engine):
    capabilities = replace(Engine.capabilities, drafts=True, hidden=True)

    def __init__(self, files: TunedFiles, settings: EngineSettings) -> None:
        super().__init__(files.weights, ov.__version__, settings)
        model = Int8Model.read(files.settings)
        self._files, self._context = files, settings.context
        # A large vocabulary takes longer to load than the network, and needs only one core.
        tokenizer = spawn(lambda: Tokenizer.from_file(files.tokenizer).compile())
        try:
            self._network = Network(model, files.weights, settings.threads or cpu_allowance())
        finally:
            self._tokenizer = tokenizer.result()
        self._caches = KVCaches(model.architecture)
        self._running = native_lock()
        self._known: dict[tuple[int, ...], Floats] = {}
        self._opening = [model.special["bos"]] if model.adds_bos else []
        self._ends = [model.special[r] for r in ("eos", "eot", "eom") if r in model.special]
        self.passes = self.tokens_read = 0
        self.adds_bos = model.adds_bos
        self.properties = {"chat_template": model.chat_template} | {
            f"{role}_token": self._tokenizer.id_to_token(token)
            for role, token in model.special.items()
        }
        # A runtime that is held to the wrong instructions gives nothing, with no error.
        if not self._network.is_sound():
            raise ArithmeticError("OpenVINO computes wrong products on this machine")

    def tokenize(self, pieces: Sequence[str]) -> list[int]:
        encoded = (self._tokenizer.encode(piece, add_special_tokens=False) for piece in pieces)
        return self._opening + [token for piece in encoded for token in piece.ids]

    def logits(self, tokens: Sequence[int], first: int = 0) -> Floats:
        """The logits after each of `tokens` from position `first` on."""
        with holding(self.lock):
            known, _ = self._read([list(tokens)], first)
        return np.stack(list(known.values()))

    def generate(self, prompt: str, request: Request) -> Generator[Chunk, None, None]:
        tokens = self.tokenize(pieces(prompt))
        if len(tokens) >= self._context:
            raise context_overflow(len(tokens), self._context)
        with holding(self.lock):
            cached, hidden = len(tokens), None
            if request.hidden_layer is not None or tuple(tokens) not in self._known:
                tokens_read = self._warm(request)
                cached = max(min(self._caches.held(tokens), len(tokens) - 1) - tokens_read, 0)
                hidden = self._read_prompt(prompt, tokens, request)
            logits = self._known[tuple(tokens)]
        finish, written = yield from self._write(tokens, logits, request)
        usage = Usage(prompt_tokens=len(tokens), cached_tokens=cached, completion_tokens=written)
        yield Chunk(finish=finish, usage=usage, hidden=hidden)

    def _read_prompt(self, prompt: str, tokens: list[int], request: Request) -> Floats | None:
        depth, layers = request.hidden_layer, self._network.architecture.layers
        layer = round(depth * layers) if isinstance(depth, float) else depth
        if layer is not None and not 1 <= layer <= layers:
            raise TercelConfigError(f"hidden_layer must be from 1 to {layers}, not {layer!r}.")
        # The best draft goes last, since the last is the one that the KV cache keeps.
        drafts = [self.tokenize(pieces(prompt + draft)) for draft in reversed(request.drafts)]
        texts = [tokens, *drafts] if drafts or request.max_tokens == 1 else [_with_quote(tokens)]
        longest = min(len(tokens) + _MAX_DRAFT_TOKENS, self._context)
        # A draft may join the prompt's last token, and so differ from it a little earlier.
        first = min(shared_length(tokens, text) for text in texts)
        first = max(min(first, len(tokens) - 1), len(tokens) - _MAX_LETTER_TOKENS)
        texts = [text[:longest] for text in texts]
        self._known, states = self._read(texts, first, hidden_layer=layer)
        if request.prefixes:
            cache = self._caches.take(tokens)
            stable = shared_length(cache.tokens, self.tokenize(pieces(request.prefixes[-1])))
            cache.stable = max(cache.stable, stable)
        return states.get(tuple(tokens))

    def _write(
        self, prompt: list[int], logits: Floats, request: Request
    ) -> Generator[Chunk, None, tuple[Literal["stop", "length"], int]]:
        """Yield the reply, and return why it ended and how many tokens it has."""
        tokens, letter, held = list(prompt), [], ""
        stops = () if request.odds else request.stop
        grammar = self._grammar(request)
        most = min(request.max_tokens, self._context - len(prompt))
        finish: Literal["stop", "length"] = "length"
        for written in range(1, most + 1):
            if written > 1:
                logits = self._logits_after(tokens, most - written)
            token = int(np.argmax(grammar.mask(logits) if grammar else logits))
            if token in self._ends:
                finish = "stop"
                break
            if grammar:
                grammar.advance(token)
            tokens.append(token)
            letter.append(token)
            text = self._text(letter)
            if text.endswith(_UNFINISHED) and len(letter) < _MAX_LETTER_TOKENS:
                continue
            if request.odds:
                rivals = request.odds if len(letter) == 1 else 1
                yield Chunk(text, odds=self._odds(logits, token, text, rivals))
            else:
                text, held, is_stopped = _before_stop(held + text, stops)
                if text:
                    yield Chunk(text)
                if is_stopped:
                    finish = "stop"
                    break
            letter = []
        if held:
            yield Chunk(held)
        return finish, written

    def _logits_after(self, tokens: list[int], most_drafted: int) -> Floats:
        with holding(self.lock):
            if tuple(tokens) not in self._known:
                text = _with_quote(tokens)[: len(tokens) + most_drafted]
                self._known, _ = self._read([text], len(tokens) - 1)
            return self._known[tuple(tokens)]

    def _text(self, tokens: list[int]) -> str:
        return self._tokenizer.decode(tokens, skip_special_tokens=True)

    def _odds(self, logits: Floats, chosen: int, text: str, count: int) -> tuple[Candidate, ...]:
        """The token that was written, and then its rivals that are whole letters."""
        highest = logits.max()
        total = float(highest + np.log(np.exp(logits - highest).sum()))
        count = min(count, len(logits))
        best = np.argpartition(logits, -count)[-count:]
        odds = [Candidate(text, float(logits[chosen]) - total)]
        for token in best[np.argsort(-logits[best], kind="stable")].tolist() if count > 1 else ():
            if token != chosen and _UNFINISHED not in (rival := self._text([token])):
                odds.append(Candidate(rival, float(logits[token]) - total))
        return tuple(odds)

    def _read(
        self, texts: Sequence[list[int]], first: int, *, hidden_layer: int | None = None
    ) -> tuple[dict[tuple[int, ...], Floats], dict[tuple[int, ...], Floats]]:
        """Read `texts`, which agree before position `first`, in one pass unless they are long.

        Returns the logits, and any hidden states, after each of their starts that reaches `first`.
        """
        cache = self._caches.take(texts[0])
        cache.cut(min(shared_length(cache.tokens, texts[0]), first))
        while first - (start := len(cache.tokens)) > _MAX_PASS_TOKENS:
            self._pass(cache, [texts[0][: start + _MAX_PASS_TOKENS]], first, None)
        return self._pass(cache, texts, first, hidden_layer)

    def _pass(
        self, cache: KVCache, texts: Sequence[list[int]], first: int, hidden_layer: int | None
    ) -> tuple[dict[tuple[int, ...], Floats], dict[tuple[int, ...], Floats]]:
        segments, rows, count, held = [], {}, 0, cache.tokens
        for text in texts:
            if (start := shared_length(held, text)) < len(text):
                segments.append(Segment(cache, start, text[start:]))
                for place in range(max(start, first), len(text)):
                    rows[tuple(text[: place + 1])] = count + place - start
                count, held = count + len(text) - start, text
        if not segments:
            return {}, {}
        cache.cut(min(segment.start for segment in segments))
        cache.reserve(max(map(len, texts)))
        with holding(self._running):
            logits, hidden = self._network.read(
                segments, list(rows.values()), hidden_layer=hidden_layer, checkpoint=_checkpoint
            )
        cache.tokens = list(held)
        self.passes, self.tokens_read = self.passes + 1, self.tokens_read + count
        states = {} if hidden is None else dict(zip(rows, hidden, strict=True))
        return dict(zip(rows, logits, strict=True)), states

    def _holds(self, prefix: str) -> bool:
        tokens = self.tokenize(pieces(prefix))
        return self._caches.held(tokens) >= len(tokens) - 1  # The last may have joined the next.

    def _read_prefix(self, prefix: str) -> int:
        tokens, before = self.tokenize(pieces(prefix)), self.tokens_read
        self._read([tokens], len(tokens))
        return self.tokens_read - before

    def _save(self, prefix: str, path: Path) -> bool:
        tokens = self.tokenize(pieces(prefix))
        self._caches.take(tokens).save(path, len(tokens))
        return True

    def _restore(self, prefix: str, path: Path) -> bool:
        tokens = self.tokenize(pieces(prefix))
        return self._caches.take(tokens).load(path, tokens)

    def _grammar(self, request: Request) -> _Grammar | None:
        if request.grammar is not None:
            return _Grammar(self._grammar_tokenizer, "gbnf", request.grammar)
        if request.schema is not None:
            return _Grammar(self._grammar_tokenizer, "json_schema", json.dumps(request.schema))
        return None

    @cached_property
    def _grammar_tokenizer(self) -> Any:
        from llguidance import LLTokenizer

        size = self._network.architecture.vocabulary
        return LLTokenizer(self._files.tokenizer.read_text("utf-8"), size, self._ends[0])


class _Grammar:
    """A request's own grammar or schema. The router keeps its grammars on its side instead."""

    def __init__(self, tokenizer: Any, kind: Any, source: str) -> None:
        from llguidance import LLMatcher, grammar_from

        self._matcher = LLMatcher(tokenizer, grammar_from(kind, source), log_level=0)

    def mask(self, logits: Floats) -> Floats:
        allowed = np.frombuffer(self._matcher.compute_logit_bias(), np.uint8, len(logits))
        if self._matcher.is_error():
            reason = self._matcher.get_error().strip().splitlines()[0]
            raise BackendError("E_BACKEND_HTTP", f"the engine cannot follow the grammar: {reason}")
        return np.where(allowed, logits, np.float32(-np.inf))

    def advance(self, token: int) -> None:
        self._matcher.consume_token(token)


def _checkpoint() -> None:
    check_cancelled()
    check_not_exiting()


def _with_quote(tokens: list[int]) -> list[int]:
    """`tokens`, and then what followed the best earlier match for their end: prose quotes much."""
    text = np.array(tokens)
    ends, matched = np.arange(len(tokens) - 1), 0
    for length in _QUOTED_TOKENS:
        longer = ends[ends >= length - 1]
        longer = longer[text[longer - length + 1] == text[-length]] if len(longer) else longer
        if not len(longer):
            break
        ends, matched = longer, length
    if not matched:
        return tokens
    return tokens + tokens[ends[-1] + 1 :][: _QUOTED_TOKENS[matched]]


def _before_stop(text: str, stops: Sequence[str]) -> tuple[str, str, bool]:
    """What can be shown of `text`, what may yet begin a stop word, and whether one has come."""
    if found := [index for stop in stops if (index := text.find(stop)) >= 0]:
        return text[: min(found)], "", True
    starts = (i for i in range(len(text)) if any(stop.startswith(text[i:]) for stop in stops))
    cut = next(starts, len(text))
    return text[:cut], text[cut:], False
