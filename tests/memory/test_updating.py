"""A new fact takes the place of one that it contradicts, and an update loses neither."""

import pytest

from tercel import Agent, Message, ToolCall
from tercel.memory import Memory
from tercel.testing import ScriptedBackend
from tests.routing.doubles import Fixed, Words

OLD, NEW = "My locker number is 217", "My locker number is 300"
FORGET = ToolCall("forget", {"topic": "locker number"})


class Judging(Fixed):
    """Says `verdict` when it is asked whether a text with 300 replaces a fact."""

    verdict = "Yes."

    def generate(self, request):
        if "\nNew: " not in request.prompt:
            return super().generate(request)
        has_news = "300" in request.prompt.rpartition("\nNew: ")[2]
        return ScriptedBackend([self.verdict if has_news else "No."]).generate(request)


def facts_after(model, request, history=()):
    with Memory("sqlite://", encoder=Words()) as memory:
        memory.remember(OLD, "fact")
        Agent(memory.tools(), model=model, encoder=Words(), min_confidence=0).run(
            request, history=history
        )
        return {node.content: node.superseded for node in memory.browse().nodes}


@pytest.mark.parametrize(
    ("verdict", "is_superseded"), [("Yes.", True), ("No.", False), ("Who can say?", False)]
)
@pytest.mark.parametrize("tool", ["remember", "update_fact"])
def test_only_a_yes_supersedes(tool, verdict, is_superseded):
    model = Judging(f'[{tool}(content="{NEW}")]')
    model.verdict = verdict

    assert facts_after(model, f"Remember that {NEW}") == {OLD: is_superseded, NEW: False}


def test_a_fact_that_is_repeated_to_be_forgotten_is_no_update():
    class Agreeable(Fixed):
        def generate(self, request):
            is_asked = "\nNew: " in request.prompt
            return (ScriptedBackend(["Yes."]) if is_asked else super()).generate(request)

    assert facts_after(Agreeable('[forget(topic="locker number")]'), f"Forget that {OLD}") == {}


def test_a_bare_value_is_stored_with_its_subject():
    said = "The boiler service is in March"

    assert said in facts_after(Judging('[remember(content="March")]'), f"{said}, note it down")


@pytest.mark.parametrize(("said", "left"), [("it is 300 now", 2), ("I have left", 0)])
def test_forgetting_with_a_new_value_is_an_update_even_after_a_confirmation(said, left):
    history = [
        Message("user", f"Forget my locker number, {said}"),
        Message("assistant", "Forget it?", pending=(FORGET,)),
    ]

    facts = facts_after(Judging("[]"), "yes", history)

    assert len(facts) == left
    assert all(is_old or "300" in fact for fact, is_old in facts.items())


@pytest.mark.parametrize(("verdict", "is_shown"), [("Yes.", False), ("No.", True)])
def test_a_request_that_tells_a_fact_is_shown_none_to_copy(verdict, is_shown):
    class Telling(Fixed):
        def generate(self, request):
            is_asked = "a new fact to keep?" in request.prompt
            return (ScriptedBackend([verdict]) if is_asked else super()).generate(request)

    model = Telling("[]")
    with Memory("sqlite://", encoder=Words()) as memory:
        memory.remember(OLD, "fact")
        Agent(memory.tools(), model=model, encoder=Words(), memory=memory).run("My locker number")

    assert (OLD in model.prompts[0]) == is_shown
