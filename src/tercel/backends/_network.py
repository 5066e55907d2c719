"""A Llama-style network on OpenVINO, with 8-bit weights and 8-bit dot products.

The graphs hold no weights. They are inputs, read in place from the mapped file, so one small graph
serves every layer, nothing is copied or repacked at the start, and processes share the memory.

A layer is three graphs: `project` makes queries, keys and values, `attend` looks at the KV cache,
and `mix` does the rest. The first and the last take all the tokens of a pass at once, so the
weights are read once however many segments it has. Keys are always attended to at their own places
in the cache, so a token's logits do not depend, to the last bit, on what shares its pass.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from tercel._machine import cpu_settings, import_openvino
from tercel.backends._kv_cache import KVCache
from tercel.backends._products import Multiply, faster_products
from tercel.models import ZERO_POINT, Architecture, Floats, Int8Model, rotation

ov = import_openvino()
op = ov.opset13

_F32 = np.float32
_MASKED = _F32(-1e30)


@dataclass(frozen=True)
class Segment:
    """Tokens to read into `cache`, in place of whatever it holds from position `start` on."""

    cache: KVCache
    start: int
    tokens: Sequence[int]


class Network:
    """Not for two threads at once."""

    def __init__(self, model: Int8Model, weights: Path, threads: int | None) -> None:
        self.architecture = shape = model.architecture
        self._arrays = model.arrays(weights)
        self._output = "token_embd" if shape.tied else "output"
        self._frequencies = shape.rope_theta ** (-np.arange(0, shape.head, 2) / shape.head)
        core, settings, multiply = ov.Core(), cpu_settings(threads), faster_products(threads)
        # In the file, a matrix has a row for each of its inputs.
        tensors = {name: ov.Tensor(array.T, True) for name, array in self._arrays.items()}

        def compiled(model: Any) -> Any:
            return core.compile_model(model, "CPU", settings).create_infer_request()

        self._project, self._attend, self._mix, self._score = (
            _Graph(build, shape, tensors, compiled, multiply)
            for build in (_project, _attend, _mix, self._head)
        )

    def read(
        self,
        segments: Sequence[Segment],
        rows: Sequence[int],
        *,
        hidden_layer: int | None = None,
        checkpoint: Callable[[], None],
    ) -> tuple[Floats, Floats | None]:
        """Make one pass. Segments of one cache are read in order, each on top of the last.

        Args:
            rows: the positions to report, counted through all the segments' tokens.
            hidden_layer: also report the hidden state after this many layers.
            checkpoint: called before each layer; it may raise to abandon the pass.

        Returns:
            The logits at `rows`, and the hidden states there if they were asked for.
        """
        shape = self.architecture
        states = self._embed([token for segment in segments for token in segment.tokens])
        places = [np.arange(s.start, s.start + len(s.tokens)) for s in segments]
        angles = np.outer(np.concatenate(places), self._frequencies)[:, None]
        turned = np.cos(angles).astype(_F32), np.sin(angles).astype(_F32)
        unturned = np.ones_like(turned[0]), np.zeros_like(turned[1])
        masks = [
            _mask(own, segment.cache.room, shape.heads // shape.kv_heads)
            for own, segment in zip(places, segments, strict=True)
        ]
        hidden = None
        for layer in range(shape.layers):
            checkpoint()
            rope = turned if shape.has_rope(layer) else unturned
            projected = self._project.run(states, *rope, layer=layer)
            seen = self._look_back(layer, segments, masks, *projected)
            states = self._mix.run(states, seen, layer=layer)[0].copy()
            if layer + 1 == hidden_layer:
                hidden = states[list(rows)]
        if not rows:
            return np.empty((0, shape.vocabulary), _F32), hidden
        return self._score.run(states[list(rows)])[0].copy(), hidden

    def is_sound(self) -> bool:
        """Whether one product comes out as NumPy has it, to within the rounding."""
        shape, arrays = self.architecture, self._arrays
        states = self._embed([0])
        ones = np.ones((1, 1, shape.head // 2), _F32)
        found = self._project.run(states, ones, 0 * ones)[2].ravel()
        normed = states * arrays["blk.0.attn_norm"] / np.sqrt((states**2).mean() + shape.epsilon)
        turned = rotation(shape.width).apply(normed)[0]
        expected = (arrays["blk.0.attn_v"] * turned).sum(axis=1) * arrays["blk.0.attn_v.scale"]
        return bool(np.linalg.norm(found - expected) <= 0.2 * np.linalg.norm(expected))

    def _embed(self, tokens: list[int]) -> Floats:
        rows = self._arrays["token_embd"][tokens] * self._arrays["token_embd.scale"][tokens, None]
        # One at a time: a product of matrices may round differently with another number of rows.
        return np.concatenate([rotation(len(row)).undo(row[None]) for row in rows])

    def _look_back(
        self,
        layer: int,
        segments: Sequence[Segment],
        masks: Sequence[Floats],
        queries: Floats,
        keys: Floats,
        values: Floats,
    ) -> Floats:
        shape, seen, first = self.architecture, np.empty_like(queries), 0
        for segment, mask in zip(segments, masks, strict=True):
            own = slice(first, first := first + len(segment.tokens))
            held = segment.cache.write(layer, segment.start, keys[own], values[own])
            # The heads that share keys go in as further queries of one head.
            by_head = queries[own].reshape(len(segment.tokens), shape.kv_heads, -1).swapaxes(0, 1)
            grouped = np.ascontiguousarray(by_head).reshape(1, shape.kv_heads, -1, shape.head)
            (found,) = self._attend.run(grouped, *held, mask)
            found = found.reshape(shape.kv_heads, len(segment.tokens), -1).swapaxes(0, 1)
            seen[own] = found.reshape(seen[own].shape)
        return seen.reshape(len(seen), -1)

    def _head(self, graph: _Graph) -> list[Any]:
        states = graph.norm(graph.input(-1, self.architecture.width), "output_norm")
        return graph.linear(states, self._output)


def _mask(places: Any, room: int, heads_in_group: int) -> Floats:
    is_later = np.arange(room) > np.repeat(places, heads_in_group)[:, None]
    mask: Floats = (is_later * _MASKED)[None, None]
    return mask


class _Graph:
    """A compiled graph, with the steps that build one. Weights are named as in GGUF.

    With `multiply`, it is cut into stages at its products, which become further inputs.
    """

    def __init__(
        self,
        build: Callable[[_Graph], list[Any]],
        shape: Architecture,
        tensors: dict[str, Any],
        compiled: Callable[[Any], Any],
        multiply: Multiply | None,
    ) -> None:
        self.shape, self._tensors = shape, tensors
        self._compiled, self._multiply = compiled, multiply
        self._inputs: list[Any] = []
        self._weights: dict[str, Any] = {}
        self._stages: list[tuple[Any, list[str], Sequence[str]]] = []
        self._end_stage(build(self))

    def run(self, *inputs: Floats, layer: int = 0) -> list[Floats]:
        """The outputs, which the next run overwrites."""
        known = [ov.Tensor(array, True) for array in inputs]
        for request, weights, matrices in self._stages:
            tensors = [*known, *(self._tensors[name.format(layer)] for name in weights)]
            for index, tensor in enumerate(tensors):
                request.set_input_tensor(index, tensor)
            request.infer(share_outputs=True)
            outputs = [tensor.data for tensor in request.output_tensors]
            if matrices and self._multiply:
                rounded, largest = outputs
                held = (self._tensors[name.format(layer)].data for name in matrices)
                sums = (self._multiply(rounded, matrix) for matrix in held)
                known += [ov.Tensor(array, True) for array in (largest, *sums)]
        return outputs

    def _end_stage(self, outputs: list[Any], matrices: Sequence[str] = ()) -> None:
        model = ov.Model(outputs, [*self._inputs, *self._weights.values()]).clone()
        self._stages.append((self._compiled(model), list(self._weights), matrices))

    def input(self, *dimensions: int, kind: type = _F32) -> Any:
        self._inputs.append(op.parameter(list(dimensions), kind))
        return self._inputs[-1]

    def weight(self, name: str) -> Any:
        """`{}` in `name` stands for the layer's number."""
        tensor = self._tensors[name.format(0)]
        # For an input of a known size, OpenVINO would fill a buffer that is never used.
        shape = [tensor.shape[0], -1] if len(tensor.shape) == 2 else tensor.shape
        self._weights[name] = op.parameter(shape, tensor.element_type)
        return self._weights[name]

    def norm(self, states: Any, name: str) -> Any:
        square = op.reduce_mean(op.power(states, _F32(2)), [-1], True)
        inverse = op.power(op.sqrt(op.add(square, _F32(self.shape.epsilon))), _F32(-1))
        return op.multiply(op.multiply(states, inverse), self.weight(name))

    def linear(self, states: Any, *names: str) -> list[Any]:
        """The product of `states` with each matrix, in whole numbers; see `models/_int8.py`."""
        width = self._tensors[names[0].format(0)].shape[0]
        turn = rotation(width)
        rows = op.reshape(op.multiply(states, turn.signs), [-1, len(turn.right)], False)
        rows = op.matmul(rows, turn.right, False, False)
        rows = op.reshape(rows, [-1, len(turn.left), len(turn.right)], False)
        rows = op.reshape(op.matmul(turn.left[None], rows, False, False), [-1, width], False)
        largest = op.maximum(op.reduce_max(op.abs(rows), [-1], True), _F32(1e-30))
        # This operation, and the multiplication of the weights, are what OpenVINO looks for
        # before it chooses its 8-bit kernels.
        limits = map(_F32, (-ZERO_POINT / 127, 1, 0, 255))
        rounded = op.fake_quantize(op.divide(rows, largest), *limits, 256)
        if self._multiply:
            self._end_stage([op.convert(rounded, np.uint8), largest], names)
            largest = self.input(-1, 1)
        products = []
        for name in names:
            if self._multiply:
                size = self._tensors[name.format(0)].shape[1]
                product = op.convert(self.input(-1, size, kind=np.int32), _F32)
            else:
                matrix = op.multiply(op.convert(self.weight(name), _F32), _F32(2))
                product = op.multiply(op.matmul(rounded, matrix, False, False), _F32(0.5))
            product = op.add(product, self.weight(f"{name}.offset"))
            product = op.multiply(product, self.weight(f"{name}.scale"))
            products.append(op.multiply(product, op.multiply(largest, _F32(1 / 127))))
        return products


def _project(graph: _Graph) -> list[Any]:
    shape = graph.shape
    states = graph.norm(graph.input(-1, shape.width), "blk.{}.attn_norm")
    cos, sin = (graph.input(-1, 1, shape.head // 2) for _ in range(2))

    def with_positions(heads: Any) -> Any:
        low, high = op.split(heads, 2, 2).outputs()
        first = op.subtract(op.multiply(low, cos), op.multiply(high, sin))
        return op.concat([first, op.add(op.multiply(high, cos), op.multiply(low, sin))], 2)

    products = graph.linear(states, "blk.{}.attn_q", "blk.{}.attn_k", "blk.{}.attn_v")
    queries, keys, values = (
        op.reshape(product, [-1, heads, shape.head], False)
        for product, heads in zip(products, (shape.heads, *[shape.kv_heads] * 2), strict=True)
    )
    queries = op.multiply(with_positions(queries), _F32(shape.head**-0.5))
    return [queries, with_positions(keys), values]


def _attend(graph: _Graph) -> list[Any]:
    queries, keys, values = (
        graph.input(1, graph.shape.kv_heads, -1, graph.shape.head) for _ in range(3)
    )
    scores = op.add(op.matmul(queries, keys, False, True), graph.input(1, 1, -1, -1))
    return [op.matmul(op.softmax(scores, 3), values, False, False)]


def _mix(graph: _Graph) -> list[Any]:
    shape = graph.shape
    states, seen = graph.input(-1, shape.width), graph.input(-1, shape.heads * shape.head)
    states = op.add(states, *graph.linear(seen, "blk.{}.attn_output"))
    normed = graph.norm(states, "blk.{}.ffn_norm")
    gate, up = graph.linear(normed, "blk.{}.ffn_gate", "blk.{}.ffn_up")
    return [op.add(states, *graph.linear(op.multiply(op.swish(gate), up), "blk.{}.ffn_down"))]
