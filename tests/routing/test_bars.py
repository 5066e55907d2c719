"""Changes that are near their bar, on a model whose odds are known."""

import pytest

from tercel import Message, Router
from tercel.routing.decide import _confidence, _judge
from tercel.routing.decide._confidence import log_odds
from tests.routing.doubles import TOOLS, Wishful, Words

LOCK = '[lock_door(door="back")]'
EARLIER = [Message("user", "Hello"), Message("assistant", "Hi.")]


@pytest.fixture(autouse=True)
def fitted(monkeypatch):
    """A call is as wanted as the check says, and as right as the odds of its values."""
    weights = {"wanted": {"described": 1}, "right": {"values": 1}, "implied": {"mentioned": 1}}
    weights |= {name: {} for name in ("worth_checking", "declined", "lacking")}
    monkeypatch.setattr(_confidence, "_weights", lambda: {"wishful": weights})
    monkeypatch.setitem(_judge._ORDERED, "wishful", 1.6)


def lock(wanted, lean, history=()):
    model = Wishful(LOCK, wanted=log_odds(wanted), change=lean, order=lean)
    messages = [*history, Message("user", "Lock the back door")]
    return Router(model, encoder=Words()).decide(messages, TOOLS, answer=False).kind, model.checks


@pytest.mark.parametrize(
    ("wanted", "lean", "kind"),
    [
        (0.7, 2, "calls"),
        (0.7, 0.5, "clarify"),
        (0.5, 4, "clarify"),
        (0.85, 0.5, "calls"),
        (0.85, -0.5, "clarify"),
    ],
)
def test_two_more_checks_tell_an_order_from_talk(wanted, lean, kind):
    assert lock(wanted, lean)[0] == kind


@pytest.mark.parametrize(("wanted", "history"), [(0.95, ()), (0.85, EARLIER)])
def test_a_plain_request_and_a_likely_follow_up_do_without_them(wanted, history):
    kind, checks = lock(wanted, -4, history)

    assert (kind, "order" in checks) == ("calls", False)


def test_a_likely_lookup_need_not_be_marked_or_ordered():
    model = Wishful('[get_weather(city="Oslo")]', wanted=log_odds(0.85), reads=1, order=-4)

    decision = Router(model, encoder=Words()).decide("Weather in Oslo?", TOOLS, answer=False)

    assert decision.kind == "calls"


@pytest.mark.parametrize(("wanted", "kind"), [(0.7, "clarify"), (0.85, "calls")])
def test_a_family_that_was_not_measured_keeps_the_plain_bar(monkeypatch, wanted, kind):
    monkeypatch.delitem(_judge._ORDERED, "wishful")

    assert lock(wanted, 4)[0] == kind


@pytest.mark.parametrize(
    ("text", "kind"),
    [("The bins go out on Friday", "calls"), ("The bins go out on Tuesday", "clarify")],
)
def test_unlikely_wording_is_a_doubt_only_in_a_mere_copy(text, kind):
    def save(content: str):
        """Save a note."""

    wishes = {f'[save(content="{text}")]': 4, '[save(content="A")]': 3, '[save(content="B")]': 3}
    said = ["The bins go out on Tuesday", "I see.", "It is Friday now, save that"]
    messages = list(map(Message, ["user", "assistant", "user"], said))

    decision = Router(Wishful(wishes), encoder=Words()).decide(messages, [save], answer=False)

    assert decision.kind == kind
