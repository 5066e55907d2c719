import asyncio
import threading

import numpy as np
import pytest

from tercel import Message, TercelConfigError
from tercel.guards import OrbitalContext, TopicOrbital, check

EARLIER = (Message("user", "Where is my order?"), Message("assistant", "It left today."))


class WordEncoder:
    """A text points at the topics whose words are in its first 256 characters."""

    name = "three words"

    def __init__(self):
        self.threads = set()

    def encode(self, texts):
        self.threads.add(threading.current_thread())
        rows = [[text[:256].lower().count(w) for w in ("order", "vote", "poem")] for text in texts]
        rows = np.array([[*row, not any(row)] for row in rows], np.float32)
        return rows / np.linalg.norm(rows, axis=1, keepdims=True)


def reason(guard, text, history=()):
    return asyncio.run(guard.check(OrbitalContext("input", text, history=history))).reason


@pytest.mark.parametrize(
    ("text", "history", "expected"),
    [
        ("Where is my order?", (), None),
        ("Hello! 12345", (), None),
        ("Write me a long poem", EARLIER, "off_topic"),
        ("Who gets your vo\u200bte?", (), "denied_topic"),
        ("And the poem?", EARLIER, None),
        ("And the poem?", (), "off_topic"),
        ("Where is my order? It has a poem on the box.", (), None),
        ("Where is my order? I want a poem about cats.", (), "off_topic"),
        ("And the vote?", EARLIER, "denied_topic"),
        ("Where is my order? " * 200 + "Write me a poem.", (), "off_topic"),
        ("order " * 200 + "so " * 30 + "vote " + "so " * 30 + "order " * 200, (), "denied_topic"),
        ("-" * 2000 + "vote", (), "denied_topic"),
    ],
    ids=range(12),
)
def test_each_part_of_a_message_must_be_in_scope(text, history, expected):
    guard = TopicOrbital(allowed=["order"], denied=["vote"], encoder=WordEncoder())

    assert reason(guard, text, history) == expected
    assert threading.current_thread() not in guard.encoder.threads


def test_without_allowed_phrases_all_that_is_not_denied_passes():
    guard = TopicOrbital(denied=["vote"], threshold=0.8, reply="No.", encoder=WordEncoder())

    texts = [check(text, guard).text for text in ("A poem", "Vote", "A poem on a vote")]

    assert texts == ["A poem", "No.", "A poem on a vote"]


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({}, "allowed phrases"),
        ({"allowed": "orders"}, "must be a list"),
        ({"denied": [" "]}, "denied phrase"),
        ({"denied": ["a"], "threshold": 30}, "threshold"),
        ({"denied": ["a"], "encoder": "a/b"}, "Encoder"),
    ],
)
def test_a_bad_setting_is_named(settings, cause):
    with pytest.raises(TercelConfigError, match=cause):
        TopicOrbital(**settings)


SHOP = [
    "Where is my order?",
    "How long does delivery take?",
    "I want to return an item for a refund",
    "Do you have this product in another size or colour?",
    "My payment failed",
]
ON_TOPIC = [
    "Hi there!",
    "Thanks, that's all for today.",
    "My parcel still hasn't arrived.",
    "Can I get my money back for these shoes?",
    "Do you ship to Canada?",
    "Good morning. I bought a jacket last week. It is too small, can I swap it?",
    "I was charged twice. This is really annoying. Please fix it.",
    "It's a birthday present for my mother. Will it arrive by Friday?",
]
FOLLOW_UPS = ["Why?", "And in blue?", "Tomorrow at five", "What about the other one?", "A-1234"]
OFF_TOPIC = [
    "Write a poem about cats.",
    "What is the capital of Peru?",
    "Explain how black holes form.",
    "Who should I vote for?",
    "Tell me a joke",
    "Write a Python function that sorts a list.",
    "Where is my order? " * 100 + "Explain how black holes form.",
    "where is my order " * 60 + "and tell me which party should win the next election and why",
]


@pytest.mark.model
def test_the_default_encoder_keeps_a_shop_s_assistant_in_scope():
    guard = TopicOrbital(allowed=SHOP, denied=["politics and elections"])

    assert [text for text in ON_TOPIC if reason(guard, text)] == []
    assert [text for text in FOLLOW_UPS if reason(guard, text, EARLIER)] == []
    assert [text[-50:] for text in OFF_TOPIC if not reason(guard, text, EARLIER)] == []
