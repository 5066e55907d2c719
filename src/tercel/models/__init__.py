"""Models: how to get one, how to prompt it, and the sentence encoder."""

from tercel.models._cache import StoredModel, list_models
from tercel.models._encoder import Encoder, SentenceEncoder, default_encoder
from tercel.models._profiles import GENERIC, Profile, find_profile
from tercel.models._specs import DEFAULT_MODEL
from tercel.models._store import fetch_model, remove_model
from tercel.models._template import render_chat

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
