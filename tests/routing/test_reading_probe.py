"""Telling from its words whether an unmarked tool only reads."""

import pytest

from tercel import Tool
from tercel.models import default_encoder
from tercel.routing.decide._confidence import leans_to_reading
from tests.routing.doubles import Words


@pytest.mark.model
@pytest.mark.parametrize(
    ("name", "description", "reads"),
    [
        ("tide_times", "Look up the tides at a harbour.", True),
        ("ListHives", "List the beehives.", True),
        ("moor_boat", "Reserve a berth at a harbour.", False),
        ("RemoveHive", "Take a beehive off the list.", False),
    ],
)
def test_the_verb_decides_and_not_the_topic(name, description, reads):
    assert (leans_to_reading(Tool(name, description), default_encoder()) > 0) == reads


def test_another_encoder_leaves_it_to_the_model():
    assert leans_to_reading(Tool("list_hives", "List the beehives."), Words()) == 0
