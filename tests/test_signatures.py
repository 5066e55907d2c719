"""What may be given by position, since that order can never change."""

from inspect import Parameter, signature

import pytest

import tercel
from tercel import backends, client, evals, guards, memory, models


@pytest.mark.parametrize(
    ("function", "names"),
    [
        (tercel.AgentResult, "status text"),
        (tercel.CallResult, "name arguments id"),
        (tercel.Decision, "kind calls"),
        (tercel.Explanation, "reason"),
        (tercel.Message, "role content"),
        (tercel.OrbitalContext, "side message"),
        (tercel.Usage, ""),
        (tercel.Verdict, "action"),
        (backends.Chunk, "text"),
        (client.RetryConfig, "max_retries"),
        (evals.load_bfcl, "data category"),
        (guards.BlockingTurn.call, "self call history"),
        (guards.InputDecision, "kind message"),
        (guards.TurnState, "turn_id conversation_id"),
        (memory.Imported, ""),
        (models.Profile, "name"),
    ],
)
def test_only_the_first_parameters_have_a_position(function, names):
    parameters = signature(function).parameters.values()

    assert [p.name for p in parameters if p.kind != Parameter.KEYWORD_ONLY] == names.split()
