"""All that uses a private part of ADK, or a step of its flow."""

from __future__ import annotations

from google.adk.events._rewind_events import get_active_events as get_active_events
from google.adk.flows.llm_flows import functions
from google.adk.models import BaseLlm
from google.adk.models.llm_request import LlmRequest
from google.adk.tools._node_tool import NodeTool as NodeTool
from google.adk.tools.base_tool import BaseTool
from google.genai import types

CONFIRMATION = functions.REQUEST_CONFIRMATION_FUNCTION_CALL_NAME
CREDENTIALS = functions.REQUEST_EUC_FUNCTION_CALL_NAME

new_adk_call_id = functions.generate_client_function_call_id
confirmation_event = functions.generate_request_confirmation_event
run_calls = functions.handle_function_calls_async


def declaration_of(tool: BaseTool) -> types.FunctionDeclaration | None:
    return tool._get_declaration()


def end_on_user(model: BaseLlm, request: LlmRequest) -> None:
    """Add ADK's own request to go on, unless the user has the last word."""
    model._maybe_append_user_content(request)
