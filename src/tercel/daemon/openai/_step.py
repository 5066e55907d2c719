"""A request of either OpenAI API as one step of a turn. What cannot be honoured is refused.

The client runs the loop, so a call that the guards stop has no result for the model to read. The
reply says what became of it instead.
"""

from __future__ import annotations

import json
from collections.abc import Container, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, Literal, NamedTuple

from tercel._settings import Limits
from tercel.agent import Steering
from tercel.connectors import read_response_format
from tercel.daemon._daemon import Daemon
from tercel.daemon._http import ApiError, Data, check_count, invalid_chat, log
from tercel.daemon._jobs import Job
from tercel.daemon.openai._wire import FunctionSchema
from tercel.daemon.turns import Turn, TurnOptions, check_history, client_tool
from tercel.errors import CallError, StorageError, TercelConfigError
from tercel.guards import ClientEngine, read_call
from tercel.messages import Message, TextDelta, ToolCall, Usage, as_messages
from tercel.routing import Choice, Shape, schema_shape, wrap
from tercel.tools import Registry, read_signature, without_repeats

_CHARS_PER_TOKEN = 4
_SCHEMA = {"name", "description", "parameters"}


class Outcome(NamedTuple):
    """`is_refusal`: JSON was asked for, and `text` is a guard's words in its place."""

    status: Literal["tool", "final", "clarify", "blocked"]
    finish_reason: Literal["stop", "length", "tool_calls", "content_filter"]
    text: str
    calls: tuple[ToolCall, ...] = ()
    is_refusal: bool = False


@dataclass
class Step:
    """What a client asks for. Once it is taken, it has its `turn` and its `usage`.

    Attributes:
        params: what this API calls the conversation and the format.
        checked: the indexes of the `messages` that the daemon itself stored.
        stops: texts that end the reply's words.
        trims: leave out the earlier turns that do not fit the model.
    """

    daemon: Daemon
    job: Job
    params: tuple[str, str]
    messages: Sequence[Message]
    functions: Sequence[FunctionSchema]
    choice: Choice | Data
    parallel: bool
    format: Data | None
    max_tokens: int | None
    checked: Container[int] = ()
    stops: Sequence[str] = ()
    trims: bool = False
    usage: Usage = field(default_factory=Usage)
    _said: str = ""
    _asked: dict[str, str] = field(default_factory=dict)  # Why each call needed approval, by id.

    def __post_init__(self) -> None:
        limits = self.daemon.limits
        check_count("tools", self.functions, "tools", limits.max_tools)
        read = [
            read_signature(one.model_dump(include=_SCHEMA), strict=one.strict)
            for one in self.functions
        ]
        tools = Registry((client_tool(one.tool.to_dict()) for one in read), limits=limits)
        self._signatures = {one.tool.name: one for one in read}
        check_history(self.messages, limits, self.params[0])
        self.messages = as_messages(self.messages)
        _check_order(self.messages, self.params[0])
        self._shape = _read_format(self.format, limits, self.params[1])
        self._mode, self._tools = _read_choice(self.choice, tools, limits)
        max_chars = None
        if self.max_tokens and self._shape is None and self.daemon.agent.engine.enforces("output"):
            # Like a stop, the cap could end a secret just short of its pattern. So it comes after.
            max_chars, self.max_tokens = self.max_tokens * _CHARS_PER_TOKEN, None
        self._stops = Stops(() if self._shape else self.stops, max_chars)

    def take(self) -> Outcome:
        """Prose goes to the job's stream as the orbitals pass it. JSON is only in the outcome."""
        self._run(self._mode)
        handed = calls = [read_call(call) for call in self.turn.reply["tool_calls"]]
        if self._mode == "auto":  # The history has a call as the orbitals left it, not as proposed.
            start = max(index for index, one in enumerate(self.messages) if one.role == "user")
            made = [
                c for one in self.messages[start:] for c in one.calls if self._tools.find(c.name)
            ]
            calls = without_repeats(handed, made, self._tools, {})
        if handed and not (calls or self.turn.reply["calls"]):
            self._run("none")
        outcome = self._of_calls(calls) if calls or self.turn.reply["calls"] else self._of_words()
        if self.job.streams and (said := self._said):  # What has been sent cannot be taken back.
            text = outcome.text
            is_said = outcome.finish_reason == "length" or said.rstrip().endswith(text.strip())
            outcome = outcome._replace(text=said if is_said else f"{said}\n\n{text}")
        self.daemon.note_reply(outcome.text)
        # As in a session, results that come back belong to the request that asked for them.
        is_new = [one.role for one in self.messages if one.role != "system"][-1] == "user"
        tokens = self.usage.prompt_tokens, self.usage.completion_tokens
        try:
            self.daemon.sessions.spend(self.daemon.model, is_new, *tokens, len(outcome.calls))
        except StorageError as error:  # The reply is worth more than its count.
            log.warning("a request is not counted in the statistics: %s", error.message)
        return outcome

    def notes(self, outcome: Outcome) -> Data:
        """The reply's extra field, `tercel`."""
        reply = self.turn.reply
        confidence = None if outcome.status == "blocked" else reply["confidence"]
        return {"status": outcome.status, "confidence": confidence, "guards": reply["guards"]}

    def _run(self, choice: Choice) -> None:
        engine = ClientEngine(self.daemon.agent.engine, self._tools)
        engine.atom = replace(engine.atom, approve=engine.atom.approve or self._deny)
        steering = Steering(
            choice=choice,
            parallel=self.parallel,
            chain=True,
            shape=self._shape,
            max_tokens=self.max_tokens,
        )
        options = TurnOptions(engine, steering, max_steps=1, trims=self.trims, one_step=True)
        self.turn = turn = Turn(self.daemon, self.job, options)
        turn.emit = self._watch
        turn.begin(None, self.messages, self.checked)
        if turn.failure:
            raise turn.failure
        self.usage += turn.run.usage
        self._show("" if self._is_overruled() else self._stops.finish())

    async def _deny(self, call: ToolCall, reason: str) -> bool:
        """These APIs cannot pause for a person."""
        self._asked[call.id] = reason
        return False

    def _watch(self, event: object) -> None:
        # Stops apply after the orbitals, or one could end a secret just short of its pattern.
        if isinstance(event, TextDelta) and self._shape is None:
            self._show(event.text if self._is_overruled() else self._stops.feed(event.text))

    def _show(self, text: str) -> None:
        if text:
            self.job.accept()  # Only now, so that a prompt that is too long still gets its 400.
            self.job.emit(TextDelta(text))
            self._said += text

    def _of_calls(self, calls: Sequence[ToolCall]) -> Outcome:
        """The calls that the guards allow, and words on those that they stopped or answered."""
        results = {one.call_id: one.content for one in self.turn.messages if one.role == "tool"}
        settled, notes = self.turn.reply["calls"], []
        for call in settled:
            why = call["error"] and call["error"]["message"]
            if reason := self._asked.get(call["id"]):
                why = (
                    f"It needs a person's approval ({reason}), which this endpoint cannot ask for."
                )
            not_made = f'The call to "{call["name"]}" was not made. {why}'
            notes.append(not_made if call["error"] else results[call["id"]])
        text = "\n".join(notes)
        if not calls:
            return self._of_guard(text, any(call["error"] for call in settled))
        # Each gets every parameter that its strict schema requires.
        whole = [
            replace(c, arguments=self._signatures[c.name].complete(c.arguments)) for c in calls
        ]
        return Outcome("tool", "tool_calls", text, tuple(whole), bool(notes and self._shape))

    def _of_words(self) -> Outcome:
        text, status = self.turn.reply["response"], self.turn.reply["status"]
        is_cut = self.turn.is_cut
        if self._is_overruled() and (text or not is_cut):
            return self._of_guard(text, status == "blocked")
        if not is_cut and self._breaks_schema(text):
            return self._of_guard("A guard's change to the reply broke its schema.", True)
        if (kept := self._stops.cut(text)) != text:
            is_cut = len(kept) == self._stops.max_chars
        return Outcome(status, "length" if is_cut else "stop", kept)

    def _of_guard(self, text: str, is_blocked: bool) -> Outcome:
        status: Literal["blocked", "final"] = "blocked" if is_blocked else "final"
        if self._shape is not None:
            return Outcome(status, "stop", text, is_refusal=self._breaks_schema(text))
        return Outcome(status, "content_filter" if is_blocked else "stop", text)

    def _is_overruled(self) -> bool:
        """Whether the reply is a refusal, or an orbital's own."""
        return self.turn.run.turn.state.action not in (None, "answered")

    def _breaks_schema(self, text: str) -> bool:
        try:
            return self._shape is not None and bool(self._shape.read(text) != json.loads(text))
        except (CallError, ValueError):
            return True


class Stops:
    """Ends one text, which comes in pieces, at a stop sequence or after `max_chars`."""

    def __init__(self, sequences: Sequence[str], max_chars: int | None) -> None:
        self.max_chars = max_chars
        self._sequences = sequences
        self._reach = max(map(len, sequences), default=1) - 1
        self._text, self._shown_chars = "", 0

    def feed(self, text: str) -> str:
        """Take the next piece, and return what can no longer turn out to be a stop sequence."""
        self._text += text
        return self._show(max(len(self._text) - self._reach, 0))

    def finish(self) -> str:
        return self._show(len(self._text))

    def cut(self, text: str) -> str:
        starts = (text.find(sequence) for sequence in self._sequences)
        end = min((start for start in starts if start >= 0), default=len(text))
        return text[:end][: self.max_chars]

    def _show(self, end: int) -> str:
        piece = self.cut(self._text)[self._shown_chars : end]
        self._shown_chars += len(piece)
        return piece


def _check_order(messages: Sequence[Message], param: str) -> None:
    """Each result must have its call, or the orbitals could not tell which tool it came from."""
    spoken = [one for one in messages if one.role != "system"]
    refuse = partial(invalid_chat, param=param)
    waiting: list[str] = []
    for message in spoken:
        if message.role == "tool":
            if message.call_id not in waiting:
                raise refuse(f'the result for "{message.call_id}" answers no call before it.')
            waiting.remove(message.call_id)
        elif waiting:
            break
        else:
            waiting = [call.id for call in message.calls]
    if waiting:
        hint = "follow the calls of a step with one result for each."
        raise refuse(f'the call "{waiting[0]}" has no result.', hint)
    requests = [one.content for one in spoken if one.role == "user"]
    if not requests or not requests[-1].strip():
        raise refuse("the user's last message is missing or empty.")
    if spoken[-1].role == "assistant":
        raise refuse("the last message is the assistant's, and a reply cannot be continued.")


def _read_format(wanted: Data | None, limits: Limits, param: str) -> Shape[Any] | None:
    """The schema in the one dialect that grammars are built from, as a tool's would be."""
    if wanted is not None and wanted.get("type") not in ("text", "json_object", "json_schema"):
        message = f'the "type" of "{param}" must be text, json_object or json_schema.'
        raise invalid_chat(message, param=param)
    try:
        schema = read_response_format(wanted)
        return None if schema is None else _as_shape(schema, limits)
    except TercelConfigError as error:
        raise ApiError.of(error.info, 400, param=param) from error


def _as_shape(schema: Mapping[str, Any], limits: Limits) -> Shape[Any]:
    is_record = bool(schema.get("properties") or schema.get("$ref"))
    described = {"name": "response_format", "parameters": schema if is_record else wrap(schema)}
    root = Registry([described], limits=limits)[0].to_dict()["parameters"]
    if is_record:
        return schema_shape(root)
    value: Data = root["properties"]["value"]
    if value.get("type") == "object":
        value.setdefault("additionalProperties", True)  # Or a server allows only the empty one.
    return schema_shape(value | {key: root[key] for key in root.keys() & {"$defs"}})


def _read_choice(choice: Choice | Data, tools: Registry, limits: Limits) -> tuple[Choice, Registry]:
    """The choice, and the tools that it is confined to. Only chat completions nest them."""
    refuse = partial(invalid_chat, param="tool_choice")

    def name_in(entry: object) -> str:
        match entry:
            case {"function": {"name": str(name)}} | {"name": str(name)}:
                if tools.find(name):
                    return name
                raise refuse(f'"tool_choice" names "{name}", which is not among the "tools".')
        raise refuse('"tool_choice" must name a tool.')

    mode: Any
    match choice if isinstance(choice, str) else choice.get("allowed_tools", choice):
        case "auto" | "none" | "required" as mode:
            names = set(tools.names)
        case {"type": "function"}:
            mode, names = "required", {name_in(choice)}
        case {"mode": "auto" | "required" as mode, "tools": list(allowed)}:
            names = set(map(name_in, allowed))
        case _:
            raise refuse('"tool_choice" must be auto, none, required, a function or a list.')
    if mode == "required" and not names:
        raise refuse('"tool_choice" requires a call, and there is no tool to call.')
    return mode, Registry([tool for tool in tools if tool.name in names], limits=limits)
