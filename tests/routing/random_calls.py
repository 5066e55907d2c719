"""Random tools, valid calls to them, and random walks through a grammar."""

from tercel import Tool, ToolCall
from tercel.routing._schema import members

AWKWARD = [
    *['"', "\\", "'", "\n", "\t", "\x00", "\x08", "\x7f", "\u2028", "Łódź", "🦅", "/", " ", ""],
    *['")]', "}}]", "</think>", "<think>", "<|im_end|>", "<tool_call>", "```", "D:\\", "null"],
]
TOOL_NAMES = [
    "f",
    "f2",
    "get",
    "get_rate",
    "get-rate",
    "files.read",
    "crm:find",
    "a/b",
    "天気",
    "if",
]
KEYS = ["a", "ab", "name", "arguments", "type", "from", "x-y", "two words", "é", "1st", 'q"', "r"]
TREE = {
    "type": "object",
    "properties": {"children": {"type": "array", "items": {"$ref": "#/$defs/Tree"}}},
}
FORMATS = {"date": "2025-03-01", "time": "09:30:00", "date-time": "2025-03-01T09:30:00.5+01:00"}
NUMBERS = [0, -1, 12, 2**70, 0.5, -1e-7, 1.2345678901234567e-4, 6.02e23, 1e300, 5e-324]
CONSTANTS = [*AWKWARD, 1, 12, 1.5, -1, True, None, [1, "a"], {"a": [None]}, [], {}]

_MAX_FREE_STEPS = 80
_PIECES = [*AWKWARD, "\\n", '\\"', "\\\\", "\\u00e9", "\\ud83e\\udd85", ", ", "e+30", "{", "["]


def random_tools(rng):
    return [
        Tool(name, parameters={**_object(rng, 2), "$defs": {"Tree": TREE}})
        for name in rng.sample(TOOL_NAMES, rng.randint(1, 3))
    ]


def random_call(tool, rng):
    """A call that `tool` accepts, with its keys in the grammar's order."""
    return ToolCall(tool.name, _value(tool.parameters, rng))


def walk(matcher, rng):
    """Write a whole reply, choosing freely at first and then making for the end."""
    for step in range(100 * _MAX_FREE_STEPS):
        if matcher.finished:
            return matcher.text
        options = [chr(byte) for byte in matcher.next_bytes() if byte < 128]
        closers = [closer for closer in ')]}"' if closer in options]
        if closers and rng.random() < (0.25 if step < _MAX_FREE_STEPS else 0.9):
            text = closers[-1] if len(options) > 64 else closers[0]
        elif rng.random() < 0.4 and matcher.allows(piece := rng.choice(_PIECES)):
            text = piece
        elif matcher.allows("天気(") and rng.random() < 0.3:
            text = "天気("
        else:
            text = matcher.forced() or (rng.choice(options) if options else None)
        matcher.advance(text or matcher.first_character())
    raise AssertionError(f"the reply does not end: {matcher.text}")


def _object(rng, depth):
    names = rng.sample(KEYS, rng.randint(0, 3))
    return {
        "type": "object",
        "properties": {name: _schema(rng, depth) for name in names},
        "required": [name for name in names if rng.random() < 0.5],
    }


def _schema(rng, depth):
    def inner():
        return _schema(rng, depth - 1)

    leaves = [
        lambda: {"type": rng.choice(["string", "integer", "number", "boolean", "null"])},
        lambda: {"type": rng.sample(["string", "integer", "number", "boolean", "null"], 2)},
        lambda: {"type": "string", "format": rng.choice([*FORMATS])},
        lambda: {"enum": rng.sample(CONSTANTS, 3)},
        lambda: {"$ref": "#/$defs/Tree"},
        dict,
    ]
    nodes = [
        lambda: _object(rng, depth - 1),
        lambda: {**_object(rng, depth - 1), "type": ["object", "null"]},
        lambda: {"type": "object", "additionalProperties": inner()},
        lambda: {"type": "array", "items": inner()},
        lambda: {"type": "array", "prefixItems": [inner(), inner()], "minItems": rng.randint(0, 2)},
        lambda: {"anyOf": [inner(), inner()]},
    ]
    return rng.choice(leaves + nodes if depth else leaves)()


def _value(schema, rng):
    if "$ref" in schema:
        return rng.choice([{}, {"children": [{}, {"children": [{"children": []}]}]}])
    if "anyOf" in schema:
        return _value(rng.choice(schema["anyOf"]), rng)
    if "enum" in schema:
        return rng.choice(schema["enum"])
    kind = schema.get("type")
    match rng.choice(kind) if isinstance(kind, list) else kind:
        case "string":
            return FORMATS.get(schema.get("format")) or "".join(rng.sample(AWKWARD, 3))
        case "integer":
            return rng.choice([number for number in NUMBERS if isinstance(number, int)])
        case "number":
            return rng.choice(NUMBERS)
        case "boolean":
            return rng.random() < 0.5
        case "null":
            return None
        case "array" if "prefixItems" in schema:
            items = schema["prefixItems"][: rng.randint(schema["minItems"], 2)]
            return [_value(item, rng) for item in items]
        case "array":
            return [_value(schema["items"], rng) for _ in range(rng.randint(0, 2))]
        case "object" if "additionalProperties" in schema:
            return {key: _value(schema["additionalProperties"], rng) for key in rng.sample(KEYS, 2)}
        case "object":
            return {
                name: _value(node, rng)
                for name, node, required in members(schema)
                if required or rng.random() < 0.5
            }
    return rng.choice(CONSTANTS)
