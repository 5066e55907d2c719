"""A run whose steps are used up says what is not done, however it got there."""

import json

import pytest

from tercel import Verdict, orbital
from tests.routing.doubles import Fixed
from tests.routing.test_steps import CANCEL, FIND, GET, IF_UNPAID, agent, shop, sure_checks

__all__ = ["shop", "sure_checks"]


def test_a_replayed_run_tells_what_was_left_as_the_recorded_one_did(shop, tmp_path):
    replies = [f'[cancel_order(order_id="{name}")]' for name in ("A-12", "C-3", "D-4")]
    request, file = "Cancel A-12, C-3 and D-4", tmp_path / "recording"

    recorded = agent(Fixed(*replies), shop, max_steps=2, record=file).run(request)
    replayed = agent(f"replay:{file}", shop, max_steps=2).run(request)

    assert recorded.text.endswith("Not done: cancel order (order id: “D-4”).")
    assert replayed.text == recorded.text


def test_so_does_one_of_a_single_step(shop, tmp_path):
    model, file = Fixed(f"[{GET}, {CANCEL}]", yes=["conditional"]), tmp_path / "recording"

    agent(model, shop, max_steps=1, record=file).run(IF_UNPAID)
    replayed = agent(f"replay:{file}", shop, max_steps=1).run(IF_UNPAID)

    assert replayed.text.endswith("Not done: cancel order (order id: “A-12”).")


@pytest.mark.parametrize(
    ("steps", "replies", "yes"),
    [
        (1, [f"[{GET}, {CANCEL}]"], ["conditional"]),
        (2, [FIND, f"[{GET}]", f"[{CANCEL}]"], []),
    ],
)
def test_a_resumed_run_tells_what_is_left(shop, tmp_path, steps, replies, yes):
    asking = orbital(
        lambda ctx: Verdict.ask("why?") if ctx.call.name == "get_order" else Verdict.allow()
    )
    options = {"call_orbitals": [asking], "journal": tmp_path / "journal.db"}
    assistant = agent(Fixed(*replies, yes=yes), shop, max_steps=steps, **options)

    paused = assistant.run(f"Find the lamp orders. {IF_UNPAID}").paused
    result = assistant.resume(json.loads(json.dumps(paused)), approved=True)

    assert shop.cancelled == ()
    assert result.text.endswith("Not done: cancel order (order id: “A-12”).")
