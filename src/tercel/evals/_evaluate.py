"""Put each case to a router, and judge what it decides."""

from __future__ import annotations

import os
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tercel import __version__
from tercel._effects import effects_of
from tercel._files import writing
from tercel.backends import ModelLike
from tercel.errors import CallError, TercelConfigError, TercelError
from tercel.evals._case import Case, digest, written
from tercel.evals._run import Outcome, Run, append, holds_run, load_run
from tercel.messages import CallResult
from tercel.routing import Router
from tercel.tools import execute, jsonable, render_result

if TYPE_CHECKING:
    from tercel.client import HawkClient
    from tercel.evals._remote import RemoteRouter

_MAX_RESULT_CHARS = 1000
_FAULTS_OF_ONE_CASE = ("E_CONTEXT_OVERFLOW", "E_LIMIT")


def evaluate(
    cases: Iterable[Case],
    router: Router | ModelLike | HawkClient | RemoteRouter = None,
    *,
    out: str | os.PathLike[str] | None = None,
    resume: bool = False,
    run_tools: bool = False,
    context: Mapping[str, Any] | None = None,
    on_outcome: Callable[[Outcome], object] = lambda outcome: None,
) -> Run:
    """Decide each case in turn, without writing answers, and return the run.

    A reply that is no valid call, and a case that is too large, get the verdict `error`. A model
    or a server that fails raises, since that says nothing of the case; `resume` goes on from there.

    Args:
        router: a router, a model for a router with the default settings, or a `HawkClient`, whose
            daemon then decides each case as a dry run.
        out: a run file, which gets each outcome as soon as it is known.
        resume: keep the outcomes in `out` whose request, label and tools are still the same.
        run_tools: run the calls that are right; a tool that fails makes its case an `error`.
        context: the values of the tools' injected parameters.
        on_outcome: called with each outcome, those that are kept first.
    """
    from tercel.client import HawkClient
    from tercel.evals._remote import RemoteRouter

    listed = list(cases)
    if not listed or not all(isinstance(case, Case) for case in listed):
        raise TercelConfigError(
            "there must be one or more cases.", hint="make them with load_cases or as_cases."
        )
    if not isinstance(router, Router | RemoteRouter):
        router = RemoteRouter(router) if isinstance(router, HawkClient) else Router(router)
    attempts = [
        (blank, partial(_attempt, router, case, run_tools, context))
        for case, blank in zip(listed, blanks(listed), strict=True)
    ]
    start = empty_run(router, run_tools=run_tools)
    return complete(start, attempts, partial(load_models, router), out, resume, on_outcome)


def complete(
    start: Run,
    attempts: Sequence[tuple[Outcome, Callable[[Outcome], Outcome]]],
    load: Callable[[], object],
    out: str | os.PathLike[str] | None,
    resume: bool,
    on_outcome: Callable[[Outcome], object],
) -> Run:
    """Fill in each blank outcome with its function, after `load`, unless `out` still has it."""
    if resume and out is None:
        raise TercelConfigError("there is no run to resume.", hint="name its file with --out.")
    path = None if out is None else Path(out)
    run, wanted = replace(start, cases=len(attempts)), [blank for blank, _ in attempts]
    with _reserved(path) if path else nullcontext():
        done = _kept(path, run, wanted) if path and resume and holds_run(path) else {}
        is_begun = False
        for outcome in done.values():
            on_outcome(outcome)
        if len(done) < len(wanted):
            load()
        for blank, attempt in attempts:
            if blank.key not in done:
                outcome = done[blank.key] = attempt(blank)
                if path and is_begun:
                    append(path, outcome)
                elif path:  # Not sooner: a start that fails must spare the run that is there.
                    replace(run, outcomes=tuple(done.values())).save(path)
                is_begun = True
                on_outcome(outcome)
        run = replace(run, outcomes=tuple(done[blank.key] for blank in wanted))
        if path and not (is_begun and list(done) == [blank.key for blank in wanted]):
            run.save(path)
    return run


def empty_run(router: Router | RemoteRouter, **settings: Any) -> Run:
    """A run with all that its outcomes will depend on, and a name in place of each object."""
    if isinstance(router, Router):
        own = {key: getattr(value, "name", value) for key, value in vars(router.settings).items()}
        del own["answers"]
        model, own["instructions"] = own.pop("backend"), "".join(m.content for m in router.opening)
    else:
        model = router.model
        own = {"daemon": router.client.health().version, "instructions": router.instructions or ""}
    return Run(model, (), settings={"tercel": __version__, **settings, **jsonable(own)})


def load_models(router: Router | RemoteRouter) -> None:
    """Fetch and load the models now, so that the first case is not timed with that."""
    if not isinstance(router, Router):
        router.wait_for_model()
    elif not router.backend.capabilities.scripted:
        router.backend.count_tokens(".")
        router.settings.encoder.encode(["."])


def blanks(cases: Sequence[Case]) -> Iterator[Outcome]:
    """For each case, the part of its outcome that is known beforehand."""
    repeats: Counter[str] = Counter()
    tools_keys: dict[int, str] = {}  # By identity: most cases share one list of tools.
    describe = cache(lambda t: digest([t.name, t.description, t.parameters, t.examples]))
    for case in cases:
        key = case.key
        repeats[key] += 1
        if id(case.tools) not in tools_keys:
            tools_keys[id(case.tools)] = digest([describe(tool) for tool in case.tools])
        yield Outcome(
            id=case.id,
            key=key if repeats[key] == 1 else f"{key}-{repeats[key]}",
            tools_key=tools_keys[id(case.tools)],
            query=case.query,
            history=tuple(message.to_dict() for message in case.messages[:-1]),
            tags=case.tags,
            expected=tuple(map(dict, case.label.calls)),
            verdict="error",
        )


@contextmanager
def _reserved(path: Path) -> Iterator[None]:
    """Keep a second process from writing the same run, and a run from replacing another file."""
    from filelock import FileLock, Timeout

    lock = FileLock(f"{path}.lock", blocking=False)
    with writing(path):
        holds_run(path)
        try:
            lock.acquire()
        except Timeout:
            raise TercelConfigError(f"another evaluation is writing {path}.") from None
    try:
        yield
    finally:
        with suppress(OSError):
            Path(lock.lock_file).unlink()
        lock.release()


def _kept(path: Path, run: Run, wanted: Sequence[Outcome]) -> dict[str, Outcome]:
    """The outcomes in the file that still hold."""
    earlier = load_run(path)
    before, now = ({"model": one.model, **one.settings} for one in (earlier, run))
    for name in now:
        if before.get(name) != now[name]:
            raise TercelConfigError(
                f"{path} was run with {name} {before.get(name)!r}, and this is {now[name]!r}.",
                hint="use the same settings, or leave out --resume to start again.",
            )
    known = {(one.key, one.tools_key): one for one in earlier.outcomes}
    return {
        blank.key: replace(found, id=blank.id, tags=blank.tags)
        for blank in wanted
        if (found := known.get((blank.key, blank.tools_key)))
    }


def _attempt(
    router: Router | RemoteRouter,
    case: Case,
    run_tools: bool,
    context: Mapping[str, Any] | None,
    blank: Outcome,
) -> Outcome:
    try:
        decision = router.decide(case.messages, case.tools, answer=False)
    except TercelError as error:
        if not isinstance(error, CallError) and error.code not in _FAULTS_OF_ONE_CASE:
            raise
        return replace(blank, reason=f"{error.code}: {error.message}")
    calls = decision.calls if decision.kind == "calls" else ()
    verdict, reason = case.verdict(calls), case.fault(calls) or ""
    if reason and decision.explanation:
        reason += f" ({decision.explanation.summary})"
    results: list[CallResult] = []
    for call in calls if run_tools and verdict == "right" else ():
        tool = next(tool for tool in case.tools if tool.name == call.name)
        with effects_of(__name__):
            results.append(execute(tool, call, context=context, after=results))
    if failure := next((result.error for result in results if result.error), None):
        verdict, reason = "error", f"{failure.code}: {failure.message}"
    return replace(
        blank,
        verdict=verdict,
        reason=reason,
        kind=decision.kind,
        calls=tuple(written(calls)),
        text=decision.text,
        confidence=decision.confidence,
        usage=decision.usage,
        replies=decision.replies,
        results=tuple(render_result(result, _MAX_RESULT_CHARS) for result in results),
    )
