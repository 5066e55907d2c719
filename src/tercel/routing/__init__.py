"""The router: a request and some tools in, a decision out. `_pipeline` has its stages in order.

The names outside `__all__` are for tercel's other packages.
"""

from tercel.routing._chat import ChatRequest as ChatRequest
from tercel.routing._chat import achat as achat
from tercel.routing._chat import as_router as as_router
from tercel.routing._chat import chat as chat
from tercel.routing._chat import finish_reason as finish_reason
from tercel.routing._chat import total_tokens as total_tokens
from tercel.routing._checking import check_size as check_size
from tercel.routing._checking import check_window as check_window
from tercel.routing._checking import is_deeper as is_deeper
from tercel.routing._decision import CUT_ANSWER as CUT_ANSWER
from tercel.routing._decision import CallReport, Decision, Explanation, ValueReport
from tercel.routing._decision import ModelReplied as ModelReplied
from tercel.routing._job import Choice as Choice
from tercel.routing._router import Router
from tercel.routing._shapes import Shape as Shape
from tercel.routing._shapes import model_shape as model_shape
from tercel.routing._shapes import schema_shape as schema_shape
from tercel.routing._shapes import wrap as wrap
from tercel.routing._syntax import format_call as format_call
from tercel.routing._syntax import write_calls as write_calls
from tercel.routing.decide import DOUBTFUL as DOUBTFUL
from tercel.routing.decide import SIDE_EFFECT_BAR as SIDE_EFFECT_BAR
from tercel.routing.decide import tell as tell
from tercel.routing.decode import as_request as as_request
from tercel.routing.decode import ask_yes_or_no as ask_yes_or_no
from tercel.routing.ground import request_start as request_start
from tercel.routing.prompt import aside_prompt as aside_prompt
from tercel.routing.prompt import extracting_prompt as extracting_prompt
from tercel.routing.read import SHOW_ALL as SHOW_ALL
from tercel.routing.read import encode_once as encode_once
from tercel.routing.read import excerpt as excerpt

__all__ = ["CallReport", "Decision", "Explanation", "Router", "ValueReport"]
