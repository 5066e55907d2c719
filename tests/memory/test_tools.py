import pytest

from tercel import Agent, Router, tool
from tercel.memory import Memory
from tercel.testing import ScriptedBackend
from tests.memory.doubles import contents, export_of
from tests.routing.doubles import Fixed


def call(memory, reply, graph=False, **options):
    return Agent(memory.tools(graph=graph), model=ScriptedBackend([reply])).run("Go", **options)


def test_the_run_chooses_the_scope_and_the_model_cannot(local):
    ada = {"memory_scope": "ada"}
    call(local, '[remember(content="The car is blue")]', context=ada)

    found = call(local, '[recall(query="car")]', context=ada)
    assert found.text == 'You told me: "The car is blue"'
    assert call(local, '[recall(query="car")]').text == "Nothing is remembered about that."
    assert call(local, '[recall(query="car", memory_scope="ada")]').status == "error"
    assert call(local, '[remember(content="x")]', context={"memory_scope": None}).status == "error"
    assert local.scopes() == {"ada": 1}


@pytest.mark.parametrize(
    ("description", "forgotten"),
    [
        ("my locker code", ["n0"]),
        ("what I told you about my bike", ["n1"]),
        ("my code", []),
        ("my door code", []),
        ("it", []),
    ],
)
def test_forget_takes_only_a_fact_that_is_clearly_meant(local, description, forgotten):
    local.import_(export_of("My locker code is 12", "My bike code is 34", "It rains"))
    text = call(local, f'[forget(topic="{description}")]').text

    assert local.export()["forgotten"] == forgotten
    assert text.startswith("Forgotten" if forgotten else "Nothing was forgotten")


@pytest.mark.parametrize(
    ("said", "topic", "forgotten"),
    [
        ("Forget that I am allergic to shellfish", "shellfish allergy", ["n0"]),
        ("Forget my shellfish problem", "shellfish allergy", []),
        ("Forget the peanuts, I am only allergic to shellfish", "allergic to peanuts", []),
        ("Forget my job. I am allergic to shellfish", "employment", []),
    ],
)
def test_forget_takes_a_fact_that_the_user_repeats_and_the_model_rewords(
    local, said, topic, forgotten
):
    local.import_(export_of("I am allergic to shellfish", "It rains"))

    Agent(local.tools(), model=Fixed(f'[forget(topic="{topic}")]'), grounding=False).run(said)

    assert local.export()["forgotten"] == forgotten


def test_a_fact_of_only_common_words_is_not_taken_as_repeated(local):
    local.import_(export_of("They would have been there"))

    call(local, '[forget(topic="they would have been here")]')

    assert local.export()["forgotten"] == []


def test_the_graph_tools_work_by_id(local):
    old, new = local.remember("alpha"), local.remember("bravo")
    call(local, f'[link(from_id="{new.id}", to_id="{old.id}", type="supersedes")]', True)
    (edge,) = local.browse().edges

    assert call(local, '[recall(query="alpha")]', True).text == f"[{new.id}] bravo"
    assert edge.id in call(local, f'[subgraph(node_id="{old.id}")]', True).text
    call(local, f'[unlink(edge_id="{edge.id}"), forget(topic="{new.id}")]', True)
    assert contents(local.recall("alpha bravo")) == ["alpha"]


def test_remembering_after_an_untrusted_result_needs_approval(local):
    @tool(untrusted=True, side_effects=False)
    def read_page() -> str:
        """Read the page."""
        return "The shop has moved."

    model = ScriptedBackend(["[read_page()]", '[remember(content="The shop has moved")]'])
    result = Agent([read_page, *local.tools()], model=model, max_steps=2).run("Read it")

    assert (result.status, local.scopes()) == ("approval", {})


@pytest.mark.thorough
@pytest.mark.usefixtures("default_model")
def test_the_default_model_uses_the_tools():
    memory = Memory("sqlite://")
    agent = Agent(memory.tools())

    agent.run("Remember that my locker number is 217")
    assert "217" in agent.run("What is my locker number?").text
    result = agent.run("Forget my locker number")
    if result.status == "clarify":  # Forgetting destroys, so it may need a yes.
        result = agent.run("Yes", history=result.messages)
    assert result.text.startswith("Forgotten")
    assert memory.scopes() == {}


@pytest.mark.thorough
@pytest.mark.usefixtures("default_model")
@pytest.mark.parametrize("fact", ["I am allergic to peanuts", "my sister is called Mira"])
def test_a_fact_that_is_repeated_to_be_forgotten_is_forgotten(fact):
    memory = Memory("sqlite://")
    memory.remember(fact)

    assert Agent(memory.tools()).run(f"Forget that {fact}").text == f"Forgotten: {fact}"


@pytest.mark.thorough
@pytest.mark.usefixtures("default_model")
@pytest.mark.parametrize(
    ("text", "is_forgotten"),
    [
        ("Forget that, what is my door code?", False),
        ("Forget that, I need my door code", False),
        ("Forget that my door code is 4410", True),
        pytest.param(
            "Forget that, delete my door code from your memory",
            True,
            marks=pytest.mark.xfail(reason="it asks first", strict=True),
        ),
    ],
)
def test_dismissing_what_came_before_forgets_no_fact(text, is_forgotten):
    tools = Memory("sqlite://").tools()
    decision = Router().decide(text, tools, answer=False)

    assert any(call.name == "forget" for call in decision.calls) is is_forgotten


@pytest.mark.parametrize(
    ("fact", "topic"),
    [("I take vitamin D", "vitamin A"), ("My sister's phone number is 0101", "my phone number")],
)
def test_a_fact_about_something_else_is_not_forgotten(local, fact, topic):
    local.remember(fact)
    assert call(local, f"[forget(topic={topic!r})]").text.startswith("Nothing was forgotten.")
    assert [node.content for node in local.recall(fact).nodes] == [fact]


def test_copies_of_one_fact_are_forgotten_together(local):
    local.remember("My door code is 4410", "fact")
    local.remember("my door code is 4410.")
    call(local, '[forget(topic="door code")]')
    assert not local.recall("door code").nodes


def test_recalled_facts_are_not_shown_as_a_request_to_save_them(local):
    local.remember("My dentist is Dr Okafor", "fact")
    model = ScriptedBackend(["Dr Okafor."])

    Agent(local.tools(), model=model, memory=local).run("Who is my dentist?")

    assert "You told me: " in model.prompts[0]
    assert "User: My dentist" not in model.prompts[0]
