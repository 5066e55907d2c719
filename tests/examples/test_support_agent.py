import copy
import io

import numpy as np
import pytest

from examples import support_agent
from tercel.testing import ScriptedBackend


class OrdersOrNot:
    """An encoder to which every text is about orders, but for one that mentions a poem."""

    name = "orders or not"

    def encode(self, texts):
        return np.array([["poem" in text, "poem" not in text] for text in texts], np.float32)


@pytest.fixture
def talk(monkeypatch, capsys):
    monkeypatch.setattr(support_agent, "ORDERS", copy.deepcopy(support_agent.ORDERS))
    monkeypatch.setattr("tercel.guards._builtin.topic.default_encoder", OrdersOrNot)

    def run(typed, *replies, code=0):
        backend = ScriptedBackend(replies)
        monkeypatch.setattr("tercel.routing._router.open_backend", lambda model: backend)
        monkeypatch.setattr("sys.stdin", io.StringIO(typed))
        assert support_agent.main([]) == code
        return capsys.readouterr().out.splitlines(), "\n".join(backend.prompts)

    return run


def test_personal_data_reaches_neither_the_model_nor_the_customer(talk):
    out, prompts = talk(
        "Where is A-1001? I am ada@example.com\n",
        "[track_order(order_id='A-1001')]",
        "It has shipped; write to bob@example.com.",
    )

    assert out == ["It has shipped; write to [EMAIL]."]
    assert all(marker in prompts for marker in ("EMAIL", "PHONE", "kettle"))
    assert not any(data in prompts for data in ("ada@", "7946"))


def test_another_subject_never_reaches_the_model(talk):
    out, prompts = talk("Write me a long poem\nWhat have I bought?\n", "[list_orders()]", "Two.")

    assert out == ["I can only help with orders and returns.", "Two."]
    assert ("poem" in prompts, "teapot" in prompts) == (False, True)


def test_another_customers_order_is_unknown(talk):
    _, prompts = talk("Where is B-2001?\n", "[track_order(order_id='B-2001')]", "No such order.")

    assert ("You have no order B-2001." in prompts, "toaster" in prompts) == (True, False)


@pytest.mark.parametrize(
    ("answer", "status"), [("yes\n", "cancelled"), ("no\n", "being packed"), ("", "being packed")]
)
def test_cancelling_waits_for_a_yes(talk, answer, status):
    out, _ = talk(f"Cancel A-1002\n{answer}", "[cancel_order(order_id='A-1002')]", "As you wish.")

    assert out == ["Cancel order 'A-1002'? [y/n]", "As you wish."]
    assert support_agent.ORDERS["ada"]["A-1002"]["status"] == status


def test_a_model_that_fails_gives_a_message_and_no_traceback(talk):
    assert talk("Where is my order?\n", code=1)[0] == []
