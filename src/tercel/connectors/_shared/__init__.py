"""What is the same in every framework. `tercel.connectors` exports the part that others need."""

from tercel.connectors._shared import _refusals as refusals
from tercel.connectors._shared._arrival import Arrival, read_role
from tercel.connectors._shared._models import AnyModel, as_model, limits_of, read_response_format
from tercel.connectors._shared._steps import (
    TOOL_ASKS,
    Attempt,
    Draft,
    aborting,
    distinct_ids,
    guarded_response,
    perform,
    raised,
    result_of,
    with_guidance,
)
from tercel.guards import (
    Connector,
    ModelT,
    as_json,
    generate_with,
    read_call,
    read_saved,
    render_guidance,
    write_call,
)
from tercel.tools._injected import injected_values

__all__ = [
    "TOOL_ASKS",
    "AnyModel",
    "Arrival",
    "Attempt",
    "Connector",
    "Draft",
    "ModelT",
    "aborting",
    "as_json",
    "as_model",
    "distinct_ids",
    "generate_with",
    "guarded_response",
    "injected_values",
    "limits_of",
    "perform",
    "raised",
    "read_call",
    "read_response_format",
    "read_role",
    "read_saved",
    "refusals",
    "render_guidance",
    "result_of",
    "with_guidance",
    "write_call",
]
