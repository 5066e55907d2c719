"""The agent: thin ways into one loop, and the connector that builds one from an atom."""

from __future__ import annotations

import os
from collections.abc import AsyncGenerator, Collection, Generator, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import fields
from functools import partial
from typing import TYPE_CHECKING, Any

from tercel._runtime import acall, aiterate, drain
from tercel._settings import DEFAULT_LIMITS, Limits, require_count, require_type
from tercel.agent._loop import Run, Steps
from tercel.agent._paused import Approved, Progress, answers_for, read_paused
from tercel.agent._results import AgentEvent, AgentResult
from tercel.backends import ModelLike, open_backend
from tercel.errors import StorageError, TercelConfigError
from tercel.guards import (
    Approver,
    Atom,
    BlockingTurn,
    Connector,
    Engine,
    Listener,
    ModelT,
    Orbital,
    generate_with,
)
from tercel.messages import MessageLike, as_messages
from tercel.models import Encoder
from tercel.routing import Router
from tercel.tools import Registry, ToolLike, no_function, read_context

if TYPE_CHECKING:
    from tercel.memory import Memory

History = Iterable[MessageLike] | None
Context = Mapping[str, Any] | None


class Agent:
    """Turns requests into calls of `tools`, and runs them.

    An agent keeps no conversation, and may be shared between threads and tasks. A mistake in the
    caller's code raises at once. What a model, a server or a tool does never raises: it gives a
    result with `status="error"`.

    Args:
        max_steps: with 1, the chosen calls are run and their results returned. With more, results
            go back to the model until it answers, or has made calls in that many steps.
        memory: where to look, before each request, for facts that bear on it. To let the model
            store and forget facts, add `memory.tools()` to `tools`.
        journal: the SQLite file or PostgreSQL URL in which `resume` records its calls. `None` is
            `journal.db` in `TERCEL_DATA`, or else in the user's data folder.

    The other arguments are those of `Router` and, from `input_orbitals` on, of `Atom`.
    """

    def __init__(
        self,
        tools: Iterable[ToolLike] = (),
        *,
        model: ModelLike = None,
        instructions: str | None = None,
        max_steps: int = 1,
        memory: Memory | None = None,
        max_repairs: int = 1,
        min_confidence: float | None = None,
        fallback: ModelLike = None,
        grounding: bool = True,
        encoder: Encoder | None = None,
        limits: Limits = DEFAULT_LIMITS,
        learned: str | os.PathLike[str] | None = None,
        record: str | os.PathLike[str] | None = None,
        journal: str | os.PathLike[str] | None = None,
        input_orbitals: Sequence[Orbital] = (),
        output_orbitals: Sequence[Orbital] = (),
        call_orbitals: Sequence[Orbital] = (),
        result_orbitals: Sequence[Orbital] = (),
        approve: Approver | None = None,
        preapproved: Collection[str] = (),
        observe: bool = False,
        on_turn: Listener | None = None,
    ) -> None:
        self.router = Router(
            model,
            instructions=instructions,
            max_repairs=max_repairs,
            min_confidence=min_confidence,
            fallback=fallback,
            grounding=grounding,
            encoder=encoder,
            limits=limits,
            learned=learned,
            record=record,
        )
        self.tools = Registry(tools, limits=limits)
        for tool in self.tools:
            if tool.function is None:
                raise no_function(tool)
        self.max_steps = require_count("max_steps", max_steps)
        if memory is not None:
            from tercel.memory import Memory

            require_type("memory", memory, Memory, "a Memory")
        self.memory = memory
        require_type("journal", journal, str | os.PathLike | None, "a URL or a path")
        self._journal = journal
        self.engine = Atom(
            name="agent",
            instructions=instructions or "",
            connector=NativeConnector(self.router.backend, limits=limits),
            tools=self.tools,
            input_orbitals=input_orbitals,
            output_orbitals=output_orbitals,
            call_orbitals=call_orbitals,
            result_orbitals=result_orbitals,
            approve=approve,
            preapproved=preapproved,
            observe=observe,
            on_turn=on_turn,
        ).create_engine()

    def run(
        self,
        request: str,
        *,
        history: History = None,
        context: Context = None,
        conversation_id: str | None = None,
    ) -> AgentResult:
        """Handle one request.

        Args:
            history: the conversation so far, such as an earlier result's `messages`.
            context: the values of the tools' `Injected` parameters, by name.
            conversation_id: what orbitals, reports and spans call this conversation.
        """
        return drain(self._start(request, history, context, conversation_id, is_watched=False))

    async def arun(
        self,
        request: str,
        *,
        history: History = None,
        context: Context = None,
        conversation_id: str | None = None,
    ) -> AgentResult:
        steps = self._start(request, history, context, conversation_id, is_watched=False)
        return await acall(partial(drain, steps))

    def stream(
        self,
        request: str,
        *,
        history: History = None,
        context: Context = None,
        conversation_id: str | None = None,
    ) -> Generator[AgentEvent, None, object]:
        """`run`, as events; the last is `RunFinished`. Closing the stream ends the run."""
        return self._start(request, history, context, conversation_id)

    def astream(
        self,
        request: str,
        *,
        history: History = None,
        context: Context = None,
        conversation_id: str | None = None,
    ) -> AsyncGenerator[AgentEvent, None]:
        return aiterate(self._start(request, history, context, conversation_id))

    def resume(
        self, paused: Mapping[str, Any], *, approved: Approved, context: Context = None
    ) -> AgentResult:
        """Go on with a run that paused for approval, in this process or another.

        No call runs twice. If the run has been resumed before, this goes on from where that got to,
        and `approved` is not used. A call that may have run then pauses it again.

        Args:
            paused: that result's `paused`.
            approved: the answer for all pending calls, or the ids of those that may run.
        """
        from tercel.storage import Journal

        progress, saved = read_paused(paused, self.tools)
        answers, values = answers_for(paused, approved), read_context(self.tools, context)
        key = str(saved["turn_id"])
        with Journal(self._journal) as journal:
            if later := journal.read(key, "", progress.revision):
                checkpoint, answers = later[1], {}
                progress, saved = read_paused(checkpoint, self.tools, progress.history)
                if ending := checkpoint.get("ending"):
                    return AgentResult(
                        *ending,
                        calls=progress.calls,
                        confidence=progress.confidence,
                        messages=progress.messages,
                    )
            run = open_run(self, progress, values, saved)
            run.record = lambda state: journal.write(key, "", state["revision"], state)
            result = drain(run.resume(answers))
            if progress.revision and not (result.paused or result.error):
                with suppress(StorageError):  # It only spares a later caller the model's last pass.
                    run.save(ending=[result.status, result.text])
            return result

    async def aresume(
        self, paused: Mapping[str, Any], *, approved: Approved, context: Context = None
    ) -> AgentResult:
        return await acall(partial(self.resume, paused, approved=approved, context=context))

    def _start(
        self,
        request: str,
        history: History,
        context: Context,
        conversation_id: str | None,
        *,
        is_watched: bool = True,
    ) -> Steps:
        if not isinstance(request, str):
            raise TercelConfigError(
                f"the request must be text, not {type(request).__name__}.",
                hint="pass earlier messages as history=.",
            )
        if not request.strip():
            raise TercelConfigError("the request is empty.")
        require_type("conversation_id", conversation_id, str | None, "text")
        values = read_context(self.tools, context)
        progress = Progress(as_messages(history or ()), conversation_id)

        def steps() -> Steps:  # A stream that nobody reads must start no turn.
            run = open_run(self, progress, values)
            run.is_watched = is_watched
            return (yield from run.begin(request))

        return steps()


def open_run(
    agent: Agent,
    progress: Progress,
    context: Mapping[str, Any],
    saved: Mapping[str, Any] | None = None,
) -> Run:
    """A run of `agent` in a new turn, or in the one that `read_paused` gave as `saved`."""
    engine = agent.engine
    if saved is None:
        state = engine.start_turn(conversation_id=progress.conversation)
    else:
        state = engine.resume_turn(saved)
    turn = BlockingTurn(engine, state)
    return Run(agent.router, turn, agent.max_steps, progress, context, memory=agent.memory)


def as_agent(given: object, complaint: str) -> Agent:
    """`given`, or the agent that it builds. Otherwise the error is `complaint` and what it is."""
    if isinstance(given, Atom) and isinstance(given.connector, NativeConnector):
        given = given.build()
    if isinstance(given, Agent):
        return given
    kind = type(given.connector if isinstance(given, Atom) else given).__name__
    raise TercelConfigError(
        f"{complaint} {'an atom with ' * isinstance(given, Atom)}a {kind}.",
        hint="it must be an Agent, or an Atom whose connector is a NativeConnector.",
    )


class NativeConnector(Connector[Agent]):
    """Builds a tercel `Agent`.

    Args:
        model: a backend or a spec, as for `Agent`.
        max_steps: as for `Agent`, but enough by default for the model to answer from a result.
        settings: any other keywords of `Agent` that an `Atom` does not take.
    """

    def __init__(self, model: ModelLike = None, *, max_steps: int = 4, **settings: Any) -> None:
        if misplaced := settings.keys() & {field.name for field in fields(Atom)}:
            raise TercelConfigError(
                f"a connector does not take {min(misplaced)}.", hint="give it to the Atom."
            )
        self.model = open_backend(model)
        self.limits = settings.get("limits", self.limits)
        self._settings: dict[str, Any] = settings | {"max_steps": max_steps}

    def build(self, atom: Atom[Any], engine: Engine) -> Agent:
        agent = Agent(
            engine.tools, model=self.model, instructions=atom.system_prompt, **self._settings
        )
        agent.engine = engine
        return agent

    async def generate_structured(
        self, model: ModelLike, *, system: str, prompt: str, schema: type[ModelT]
    ) -> ModelT:
        router = Router(self.model if model is None else model)
        return await generate_with(router, system, prompt, schema)
