"""Running an ONNX graph: on ONNX Runtime, or on tract where that has no wheel for this Python."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tercel.models._machine import usable_cpus

if TYPE_CHECKING:
    from numpy.typing import NDArray

Graph = Callable[[Mapping[str, "NDArray[Any]"]], "NDArray[Any]"]
"""From inputs by name, of which it takes those that it knows, to the first output."""

_MAX_THREADS = 4


def open_graph(path: Path) -> Graph:
    return _on_tract(path) if find_spec("onnxruntime") is None else _on_onnxruntime(path)


def _on_onnxruntime(path: Path) -> Graph:
    # onnxruntime reads this as it loads; nothing is to leave the machine unasked.
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4  # Failures are raised; they need not be printed too.
    options.intra_op_num_threads = min(len(usable_cpus()), _MAX_THREADS)
    # Idle threads would otherwise spin on the cores that the engine is about to use.
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    options.add_session_config_entry("session.inter_op.allow_spinning", "0")
    session = onnxruntime.InferenceSession(str(path), options, providers=["CPUExecutionProvider"])
    names = [node.name for node in session.get_inputs()]
    return lambda inputs: session.run(None, {name: inputs[name] for name in names})[0]


def _on_tract(path: Path) -> Graph:
    import tract

    model = tract.onnx().load(path).into_model()
    names = [model.input_name(index) for index in range(model.input_count())]
    runnable = model.into_runnable()
    return lambda inputs: runnable.run([inputs[name] for name in names])[0].to_numpy()
