"""Models: how to get one, how to prompt it, and the sentence encoder."""

from typing import TYPE_CHECKING

from tercel._lazy import lazy_getattr
from tercel.models._cache import StoredModel, list_models
from tercel.models._cache import TunedFiles as TunedFiles
from tercel.models._cache import verify_model as verify_model
from tercel.models._encoder import Encoder, SentenceEncoder, default_encoder
from tercel.models._profiles import GENERIC, Profile, find_profile, render_chat
from tercel.models._specs import DEFAULT_MODEL
from tercel.models._specs import ENCODER_PREFIX as ENCODER_PREFIX
from tercel.models._specs import HUB_PREFIX as HUB_PREFIX
from tercel.models._specs import SMALLER as SMALLER
from tercel.models._specs import check_file as check_file
from tercel.models._specs import encoder_spec as encoder_spec
from tercel.models._store import cached_model as cached_model
from tercel.models._store import fetch_model, remove_model

# The tuned engine's weights need NumPy, which is slow to import.
if TYPE_CHECKING:
    from tercel.models._checkpoint import Architecture as Architecture
    from tercel.models._int8 import ZERO_POINT as ZERO_POINT
    from tercel.models._int8 import Floats as Floats
    from tercel.models._int8 import Int8Model as Int8Model
    from tercel.models._int8 import rotation as rotation
else:
    _INT8 = ("Architecture", "Floats", "Int8Model", "ZERO_POINT", "rotation")
    __getattr__ = lazy_getattr(__name__, dict.fromkeys(_INT8, "_int8"))

__all__ = [
    "DEFAULT_MODEL",
    "GENERIC",
    "Encoder",
    "Profile",
    "SentenceEncoder",
    "StoredModel",
    "default_encoder",
    "fetch_model",
    "find_profile",
    "list_models",
    "remove_model",
    "render_chat",
]
