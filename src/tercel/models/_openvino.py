"""OpenVINO, which runs the tuned engine and the encoder, imported so that it sends nothing."""

from __future__ import annotations

import sys
import threading
from importlib import import_module
from typing import Any

_CONVERTER = "openvino.tools.ovc"
_importing = threading.Lock()


def import_openvino() -> Any:
    """`import openvino` also imports its model converter, which reports each import to Intel."""
    with _importing:
        if "openvino" in sys.modules:
            return import_module("openvino")
        sys.modules[_CONVERTER] = None  # type: ignore[assignment]
        try:
            module = import_module("openvino")
        finally:
            del sys.modules[_CONVERTER]
        vars(module).setdefault("__getattr__", _converter_on_demand)
        return module


def _converter_on_demand(name: str) -> Any:
    """Keep `openvino.convert_model` for a program that uses OpenVINO itself."""
    if name != "convert_model":
        raise AttributeError(f"module 'openvino' has no attribute {name!r}")
    return import_module(_CONVERTER).convert_model


def cpu_settings(threads: int | None) -> dict[str, Any]:
    """How to compile a graph. Left alone, OpenVINO pins threads, and may round to 16 bits."""
    settings: dict[str, Any] = {"INFERENCE_PRECISION_HINT": "f32", "ENABLE_CPU_PINNING": False}
    if threads:
        settings |= {"INFERENCE_NUM_THREADS": threads, "ENABLE_HYPER_THREADING": True}
    return settings
