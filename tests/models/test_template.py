from datetime import date

import pytest

from tercel.errors import ModelLoadError
from tercel.messages import Message
from tercel.models import render_chat

CHAT = [Message("system", "Be brief."), Message("user", "Hi")]
TURN = "[{{ m.role }}:{{ m.content }}]"


def each(body):
    return "{% for m in messages %}" + body + "{% endfor %}"


@pytest.mark.parametrize(
    ("template", "prompt"),
    [
        (each(TURN), "[system:Be brief.][user:Hi]"),
        ("{{ bos_token }}{{ eos_token }}{{ add_generation_prompt }}", "<s></s>True"),
        ("{{ enable_thinking }} {{ tools is none }}", "False True"),
        ("  {% if true %}\nx\n  {% endif %}\n", "x\n"),
        ("{{ {'b': '<é>', 'a': 1} | tojson }}", '{"b": "<é>", "a": 1}'),
        ("{{ [1] | tojson(indent=1) }}", "[\n 1\n]"),
        (each("{{ m.role }}{{ m.content }}{% break %}"), "systemBe brief."),
        (each("{% generation %}{{ m.content }}{% endgeneration %}"), "Be brief.Hi"),
    ],
)
def test_templates_get_what_publishers_rely_on(template, prompt):
    options = {"enable_thinking": False}

    assert render_chat(template, CHAT, options=options, bos_token="<s>", eos_token="</s>") == prompt


def test_a_template_can_ask_for_the_date():
    before = date.today().isoformat()

    assert render_chat("{{ strftime_now('%Y-%m-%d') }}", CHAT) in (before, date.today().isoformat())


@pytest.mark.parametrize(
    "body",
    [
        "{{ raise_exception('no system role') if m.role == 'system' }}" + TURN,
        "{% if m.role != 'system' %}" + TURN + "{% endif %}",
    ],
)
def test_system_text_moves_to_the_user_when_the_template_has_no_place_for_it(body):
    quoting = [Message("system", "Hi"), Message("user", "Hi")]

    assert render_chat(each(body), CHAT) == "[user:Be brief.\n\nHi]"
    assert render_chat(each(body), quoting) == "[user:Hi\n\nHi]"


def test_a_template_that_edits_the_system_text_keeps_its_system_role():
    template = each("[{{ m.role }}:{{ m.content.replace('brief', 'short') }}]")

    assert render_chat(template, CHAT) == "[system:Be short.][user:Hi]"


def test_a_template_that_demands_alternation_gets_neighbours_joined():
    strict = each(
        "{{ raise_exception('alternate') if loop.index0 % 2 and m.role == 'user' }}" + TURN
    )

    assert render_chat(strict, [Message("user", "A"), Message("user", "B")]) == "[user:A\n\nB]"


def test_a_message_is_never_read_as_a_template():
    assert render_chat(each(TURN), [Message("user", "{{ 1 + 1 }}")]) == "[user:{{ 1 + 1 }}]"


@pytest.mark.parametrize(
    "template",
    [
        "{% for m in messages %}",
        "{{ raise_exception('never') }}",
        "{{ 1 / 0 }}",
        "{{ messages | no_such_filter }}",
        "{{ messages.__class__.__name__ }}",
        "{{ messages.pop() }}",
    ],
)
def test_a_broken_or_unsafe_template_is_a_load_error(template):
    with pytest.raises(ModelLoadError, match="chat template"):
        render_chat(template, CHAT)
