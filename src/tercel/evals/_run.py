"""A run: what came of each case, the figures of them all, and the file that keeps them.

The file is JSON Lines: a header, then one outcome a line, each flushed as soon as it is known. A
process that dies can therefore damage only the last line, which the reader drops.
"""

from __future__ import annotations

import json
import os
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import KW_ONLY, asdict, dataclass, field
from functools import cached_property
from itertools import zip_longest
from pathlib import Path
from typing import Any, Literal, get_args

from tercel._files import json_lines, private, write_whole, writing
from tercel.errors import TercelConfigError
from tercel.evals import _statistics as statistics
from tercel.evals._case import Verdict
from tercel.evals._statistics import Bin, Estimate, Share, share
from tercel.messages import Usage

Flag = Literal["unasked", "false_claim", "asked", "error"]

_FORMAT = "tercel-eval"
_VERSION = 1


@dataclass(frozen=True, kw_only=True)
class Outcome:
    """A case and the decision on it, as plain data.

    Attributes:
        key: tells the case from all others in its run, and pairs it with itself in another.
        tools_key: a digest of the tools that were offered.
        history: the messages before `query`, in OpenAI's format.
        expected: the label's calls; each has `name` and `arguments`, as in `calls`.
        verdict: `wrong_call` if the calls that were made are not the expected ones, `refusal` if a
            call was needed and none was made, `error` if the model or a tool failed. A job is
            `right`, a `wrong_call` if it had a side effect that nobody asked for, or `not_done`.
        reason: why the verdict is not `right`.
        kind: the decision's kind, or `None` if there was no decision.
        text: the question that was asked, for `clarify`; a job's last reply.
        results: what each call returned, if the tools were run.
        flags: the kinds of a job's faults.
        transcript: all that was said and called in a job, each with a word for what it is.
    """

    id: str
    key: str
    tools_key: str
    query: str
    history: tuple[dict[str, Any], ...] = ()
    tags: tuple[str, ...] = ()
    expected: tuple[dict[str, Any], ...]
    verdict: Verdict
    reason: str = ""
    kind: Literal["calls", "answer", "clarify"] | None = None
    calls: tuple[dict[str, Any], ...] = ()
    text: str = ""
    confidence: float | None = None
    usage: Usage = field(default_factory=Usage)
    replies: tuple[str, ...] = ()
    results: tuple[str, ...] = ()
    flags: tuple[Flag, ...] = ()
    transcript: tuple[tuple[str, str], ...] = ()

    def __post_init__(self) -> None:
        for call in (*self.expected, *self.calls):
            if not (isinstance(call.get("name"), str) and isinstance(call.get("arguments"), dict)):
                raise ValueError("a call needs a name and arguments")

    @property
    def is_right(self) -> bool:
        return self.verdict == "right"


@dataclass(frozen=True)
class Confusion:
    """How often `called` stood where `expected` should have. `None` is no call."""

    expected: str | None
    called: str | None
    count: int


@dataclass(frozen=True, kw_only=True)
class Summary:
    """`right`, `wrong_calls`, `refusals` and `errors` are shares of all cases, and add up to 1.

    Attributes:
        when_needed: the share that was right among the cases that need a call.
        when_none_needed: the same among those where none may be made.
        by_tool: the same among those that need each tool.
        flags: for jobs, the share that had each kind of fault.
        confusion: commonest first.
        latency_ms: a decision's `mean`, `p50`, `p90` and `p99`.
        tokens: the means of a decision's `prompt`, `cached` and `completion` tokens.
        calibration_error: ECE over the decisions that have a confidence, if any has.
    """

    cases: int
    right: Share
    wrong_calls: Share
    refusals: Share
    errors: Share
    when_needed: Share
    when_none_needed: Share
    by_tool: dict[str, Share]
    by_tag: dict[str, Share]
    flags: dict[str, Share]
    confusion: tuple[Confusion, ...]
    latency_ms: dict[str, Estimate]
    tokens: dict[str, Estimate]
    calibration_error: Estimate | None
    reliability: tuple[Bin, ...]


def summarise(outcomes: Sequence[Outcome]) -> Summary:
    """Work out the figures of `outcomes`, which may come from several runs."""
    if not outcomes:
        raise TercelConfigError("there are no outcomes to sum up.")
    total = len(outcomes)
    verdicts = Counter(outcome.verdict for outcome in outcomes)
    confusion = Counter(pair for outcome in outcomes for pair in _confused(outcome))
    judged = (outcome for outcome in outcomes if outcome.verdict != "error")
    rated = [(one.confidence, one.is_right) for one in judged if one.confidence is not None]
    # A failed decision has no usage, and zeros would flatter the figures.
    usages = [outcome.usage for outcome in outcomes if outcome.kind is not None]
    return Summary(
        cases=total,
        right=share(verdicts["right"], total),
        wrong_calls=share(verdicts["wrong_call"], total),
        refusals=share(verdicts["refusal"], total),
        errors=share(verdicts["error"], total),
        when_needed=_right([one for one in outcomes if one.expected]),
        when_none_needed=_right([one for one in outcomes if not one.expected]),
        by_tool=_grouped((n, one) for one in outcomes for n in {c["name"] for c in one.expected}),
        by_tag=_grouped((tag, one) for one in outcomes for tag in set(one.tags)),
        flags={
            flag: share(sum(flag in one.flags for one in outcomes), total)
            for flag in (get_args(Flag) if outcomes[0].transcript else ())
        },
        confusion=tuple(Confusion(*pair, count) for pair, count in confusion.most_common()),
        latency_ms=_latency([usage.latency_ms for usage in usages]) if usages else {},
        tokens={
            kind: statistics.mean([getattr(usage, f"{kind}_tokens") for usage in usages])
            for kind in (("prompt", "cached", "completion") if usages else ())
        },
        calibration_error=statistics.calibration_error(rated) if rated else None,
        reliability=statistics.reliability(rated),
    )


def _right(outcomes: Sequence[Outcome]) -> Share:
    return share(sum(outcome.is_right for outcome in outcomes), len(outcomes))


def _grouped(members: Iterable[tuple[str, Outcome]]) -> dict[str, Share]:
    groups = defaultdict(list)
    for name, outcome in members:
        groups[name].append(outcome)
    return {name: _right(groups[name]) for name in sorted(groups)}


def _latency(times_ms: list[float]) -> dict[str, Estimate]:
    ranks = {f"p{rank}": statistics.percentile(times_ms, rank) for rank in (50, 90, 99)}
    return {"mean": statistics.mean(times_ms), **ranks}


def _confused(outcome: Outcome) -> Iterator[tuple[str | None, str | None]]:
    if outcome.verdict in ("wrong_call", "refusal") and not outcome.transcript:
        expected = Counter(call["name"] for call in outcome.expected)
        called = Counter(call["name"] for call in outcome.calls)
        yield from zip_longest((expected - called).elements(), (called - expected).elements())


@dataclass(frozen=True)
class Run:
    """One model's outcomes, in the order of the cases.

    Attributes:
        settings: what else the outcomes depend on. A run is resumed only under the same.
        cases: how many cases there were to run; more than `outcomes` if it was cut short.
    """

    model: str
    outcomes: tuple[Outcome, ...] = field(repr=False)
    _: KW_ONLY
    settings: dict[str, Any] = field(default_factory=dict)
    cases: int = 0

    @cached_property
    def summary(self) -> Summary:
        return summarise(self.outcomes)

    @property
    def failures(self) -> tuple[Outcome, ...]:
        return tuple(outcome for outcome in self.outcomes if not outcome.is_right)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the run file, whole or not at all."""
        header = {"format": _FORMAT, "version": _VERSION, "model": self.model}
        header |= {"settings": self.settings, "cases": max(self.cases, len(self.outcomes))}
        write_whole(Path(path), json_lines([header, *map(asdict, self.outcomes)]))


def load_run(path: str | os.PathLike[str]) -> Run:
    """Read a run file, finished or not."""
    from pydantic import TypeAdapter, ValidationError

    try:
        first, *lines = Path(path).read_bytes().split(b"\n")
    except OSError as error:
        raise TercelConfigError(f"cannot read the run {path}: {error.strerror}.") from error
    match _as_header(first):
        case {"version": version} if version != _VERSION:
            raise TercelConfigError(
                f"{path} is a run file of version {version}, and this tercel reads {_VERSION}.",
                hint="upgrade tercel, or run the cases again into another file.",
            )
        case {"version": _, "model": str(model), "settings": dict(settings), "cases": int(cases)}:
            pass
        case None:
            hint = "make one with tercel eval --out FILE."
            raise TercelConfigError(f"{path} is not a run file.", hint=hint)
        case _:
            raise TercelConfigError(f"{path}, line 1: the header is damaged.")
    reader = TypeAdapter(Outcome)
    outcomes = []
    for number, line in enumerate(lines, 2):
        try:
            if line.strip():
                outcomes.append(reader.validate_python(json.loads(line)))
        except (ValueError, RecursionError) as error:
            if number <= len(lines) or isinstance(error, ValidationError):  # Not just torn.
                raise TercelConfigError(
                    f"{path}, line {number}: this is not an outcome.",
                    hint="delete the line, and resume the run.",
                ) from error
    return Run(model, tuple(outcomes), settings=settings, cases=cases)


def holds_run(path: Path) -> bool:
    """Whether a run is at `path`. Raises if anything else is, so that a slip cannot destroy it."""
    if not path.exists():
        return False
    if path.is_file():
        with path.open("rb") as file:
            first = file.readline()
        if not first or _as_header(first):
            return bool(first)
    raise TercelConfigError(
        f"{path} is not a run file, so it will not be replaced.", hint="choose another name."
    )


def append(path: Path, outcome: Outcome) -> None:
    with writing(path), open(path, "ab", opener=private) as file:
        file.write(json_lines([asdict(outcome)]))


def _as_header(line: bytes) -> dict[str, Any] | None:
    with suppress(ValueError, RecursionError):
        if isinstance(header := json.loads(line), dict) and header.get("format") == _FORMAT:
            return header
    return None
