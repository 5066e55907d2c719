"""Products of 8-bit matrices for a CPU without VNNI, where OpenVINO's are no faster than floats.

ONNX Runtime's take half the time there. Both are exact, so the choice changes no result.
"""

from __future__ import annotations

import os
from collections.abc import Callable
from importlib.util import find_spec
from typing import Any

from tercel._machine import has_vnni

Multiply = Callable[[Any, Any], Any]
"""From unsigned and signed bytes to their product in 32-bit integers."""


def faster_products(threads: int | None) -> Multiply | None:
    if has_vnni() or find_spec("onnxruntime") is None:
        return None
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # It is read as the library loads.
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads or 0
    options.enable_cpu_mem_arena = False  # It would keep the memory of the longest pass.
    # Between products, the cores are OpenVINO's.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    session = onnxruntime.InferenceSession(_model(), options, ["CPUExecutionProvider"])
    return lambda left, right: session.run(None, {"a": left, "b": right})[0]


def _model() -> bytes:
    """`y = MatMulInteger(a, b)`, by the field numbers of onnx.proto."""

    def field(number: int, value: int | bytes) -> bytes:
        if isinstance(value, int):
            return bytes([number << 3, value])
        return bytes([number << 3 | 2, len(value)]) + value

    node = field(1, b"a") + field(1, b"b") + field(2, b"y") + field(4, b"MatMulInteger")
    graph = field(1, node) + field(2, b"product")
    for side, name, element_type in ((11, b"a", 2), (11, b"b", 3), (12, b"y", 6)):
        graph += field(side, field(1, name) + field(2, field(1, field(1, element_type))))
    return field(1, 8) + field(8, field(2, 13)) + field(7, graph)
