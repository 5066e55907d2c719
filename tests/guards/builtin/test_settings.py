"""What holds for every built-in."""

import json

import pytest

from tercel import guards

SETTINGS = {
    "ArgumentOrbital": (
        {"argument": "a", "minimum": 1},
        {"argument": "b", "minimum": 2, "maximum": 3, "choices": [1], "predicate": bool}
        | {"tools": ["t"], "optional": True, "action": "ask", "reply": "No."},
    ),
    "CallBudgetOrbital": (
        {"per_turn": 1},
        {"per_turn": 2, "per_conversation": 2, "tools": ["t"], "per_tool": True, "action": "ask"},
    ),
    "MessageLengthOrbital": ({"max_words": 1}, {"max_words": 2, "max_chars": 2, "reply": "No."}),
    "PathOrbital": ({"folder": "."}, {"folder": "..", "arguments": ["a"], "optional": True}),
    "PatternOrbital": (
        {"patterns": "a"},
        {"patterns": "b", "action": "redact", "ignore_case": True, "max_match_chars": 1},
    ),
    "PersonalDataOrbital": ({}, {"kinds": ["ip"], "regions": ["fr"], "replacement": "-"}),
    "SecretsOrbital": ({}, {"kinds": ["jwt"], "action": "block", "tools": ["t"], "guidance": "No"}),
    "ToolListOrbital": ({"deny": ["a"]}, {"deny": ["b"], "allow": [], "side_effects_only": True}),
    "TopicOrbital": ({"denied": ["a"]}, {"denied": ["b"], "allowed": ["c"], "threshold": 0.9}),
    "TurnLimitOrbital": ({"max_turns": 1}, {"max_turns": 2, "warn_before": 1, "warning": "Soon."}),
}


@pytest.mark.parametrize("name", SETTINGS)
def test_each_setting_changes_the_fingerprint_and_nothing_else_does(name):
    kind, (usual, changes) = getattr(guards, name), SETTINGS[name]
    changed = [kind(**usual | {key: value}) for key, value in (changes | {"timeout": 5}).items()]

    assert kind(**usual).fingerprint() == kind(**usual).fingerprint()
    assert len({one.fingerprint() for one in [kind(**usual), *changed]}) == len(changed) + 1
    assert all(json.loads(json.dumps(one.config()))["kind"] == name for one in changed)


def test_a_built_in_loads_only_its_own_libraries(python):
    done = python("""
        import sys
        from tercel.guards import PathOrbital, SecretsOrbital, TopicOrbital, deny
        TopicOrbital(denied=["politics"])
        print({"re2", "phonenumbers", "stdnum", "onnxruntime", "numpy"} & sys.modules.keys())
    """)

    assert done.stdout == "set()\n"
