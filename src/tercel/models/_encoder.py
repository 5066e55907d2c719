"""Sentence vectors, which tell how near a request is to each tool."""

from __future__ import annotations

import json
import os
import threading
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Protocol, runtime_checkable

from tercel._machine import (
    check_not_exiting,
    cpu_allowance,
    cpu_settings,
    import_openvino,
    is_out_of_memory,
    native_lock,
)
from tercel._runtime import check_cancelled, holding
from tercel._settings import user_path
from tercel.errors import ModelLoadError, TercelConfigError
from tercel.messages import well_formed
from tercel.models._cache import Entry, Manifest
from tercel.models._specs import ENCODER_PREFIX, REPO, encoder_spec

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray

DEFAULT_ENCODER = "Xenova/all-MiniLM-L6-v2"

_GRAPHS = ("onnx/model.onnx", "model.onnx")
_TOKENIZER = "tokenizer.json"
_LENGTH_SETTINGS = {
    "sentence_bert_config.json": "max_seq_length",
    "tokenizer_config.json": "model_max_length",
}
_MAX_TOKENS = 256
_BATCH_TOKENS = 1024
_NEEDED_FILES = f"an encoder needs {_GRAPHS[0]} and {_TOKENIZER}, as {DEFAULT_ENCODER} has."


@runtime_checkable
class Encoder(Protocol):
    """Turns texts into vectors. Encoders with one `name` must give the same vectors."""

    @property
    def name(self) -> str: ...

    def encode(self, texts: Sequence[str]) -> NDArray[np.float32]:
        """Return one row of unit length for each text, so a dot product is a cosine."""
        ...


class SentenceEncoder:
    """A mean-pooled sentence model in ONNX form, from a hub repository or a folder.

    It loads on first use and is safe to share between threads. It reads the first 256 tokens
    of a text.
    """

    def __init__(self, model: str | os.PathLike[str] = DEFAULT_ENCODER) -> None:
        self.name = os.fspath(model)
        self._lock = threading.Lock()
        self._network: _Network | None = None

    def __repr__(self) -> str:
        return f"SentenceEncoder({self.name!r})"

    def encode(self, texts: Sequence[str]) -> NDArray[np.float32]:
        """Return one row of unit length for each text."""
        if isinstance(texts, str) or not all(isinstance(text, str) for text in texts):
            raise TercelConfigError("encode takes a list of strings.")
        try:
            with holding(self._lock):
                if self._network is None:
                    self._network = _load(self.name)
            return self._network.encode(texts)
        except Exception as error:
            if not is_out_of_memory(error):
                raise
            message = f"there is too little memory to run the encoder {self.name}."
            hint = "free some memory, or raise this process's limit."
            raise ModelLoadError(message, hint=hint) from error


_shared: dict[str, SentenceEncoder] = {}


def default_encoder() -> SentenceEncoder:
    """Return the encoder that the whole process shares. `TERCEL_ENCODER` replaces its model."""
    model = os.environ.get("TERCEL_ENCODER", "").strip() or DEFAULT_ENCODER
    return _shared.setdefault(model, SentenceEncoder(model))


class _Network:
    def __init__(self, graph: Path, folder: Path) -> None:
        from tokenizers import Tokenizer, Truncation

        tokenizer = Tokenizer.from_file(folder / _TOKENIZER)
        tokenizer.padding = None
        files = ((folder / name, key) for name, key in _LENGTH_SETTINGS.items())
        limits = [json.loads(path.read_bytes()).get(key) for path, key in files if path.is_file()]
        tokenizer.truncation = Truncation(int(min([_MAX_TOKENS, *filter(None, limits)])))
        self._tokenizer = tokenizer.compile()
        self._running = native_lock()
        with self._running:
            check_not_exiting()
            core = import_openvino().Core()
            self._graph = core.compile_model(graph, "CPU", cpu_settings(cpu_allowance()))
            self._request = self._graph.create_infer_request()
        self._width = self._embed([[0]]).shape[1]

    def encode(self, texts: Sequence[str]) -> NDArray[np.float32]:
        import numpy as np

        tokens = [self._tokenizer.encode(well_formed(text)).ids or [0] for text in texts]
        vectors = np.empty((len(tokens), self._width), np.float32)
        # Texts of like length go together, so that little of a batch is padding.
        waiting = sorted(range(len(tokens)), key=lambda index: -len(tokens[index]))
        while waiting:
            check_cancelled()
            batch = waiting[: _BATCH_TOKENS // len(tokens[waiting[0]])]
            del waiting[: len(batch)]
            vectors[batch] = self._embed([tokens[index] for index in batch])
        return vectors

    def _embed(self, batch: Sequence[Sequence[int]]) -> NDArray[np.float32]:
        import numpy as np

        ids = np.zeros((len(batch), max(map(len, batch))), np.int64)
        mask = np.zeros_like(ids)
        for row, tokens in enumerate(batch):
            ids[row, : len(tokens)] = tokens
            mask[row, : len(tokens)] = 1
        inputs = {"input_ids": ids, "attention_mask": mask, "token_type_ids": np.zeros_like(ids)}
        with holding(self._running):
            check_not_exiting()
            wanted = {port.any_name: inputs[port.any_name] for port in self._graph.inputs}
            states = self._request.infer(wanted)[0]
        # A sum has the direction of the mean. Some graphs have pooled already.
        pooled = states.sum(axis=1, where=mask[..., None] == 1) if states.ndim == 3 else states
        lengths = np.linalg.norm(pooled, axis=1, keepdims=True)
        return np.asarray(pooled / np.maximum(lengths, 1e-12), np.float32)


def _load(model: str) -> _Network:
    spec = encoder_spec(model)
    repo = spec.removeprefix(ENCODER_PREFIX)
    folder = user_path(model)
    hint = _NEEDED_FILES
    if not os.path.isdir(folder):  # noqa: PTH112 - Path's raises for a name that is too long
        if not REPO.fullmatch(repo):
            hint = f'give a folder, or OWNER/REPO as in "{DEFAULT_ENCODER}".'
            message = f"the encoder {model!r} is neither a folder nor a hub repository."
            raise ModelLoadError(message, hint=hint)
        folder = (entry := Entry.at(spec.lower())).folder
        entry.ensure(spec, Entry.read, lambda: _download(repo, spec, entry))
        hint = f'run "tercel models rm {spec}" to have it downloaded again.'
    graph = next((folder / name for name in _GRAPHS if (folder / name).is_file()), None)
    if graph is None or not (folder / _TOKENIZER).is_file():
        raise ModelLoadError(f"there is no encoder in {folder}.", hint=_NEEDED_FILES)
    try:
        return _Network(graph, folder)
    except Exception as error:  # The libraries' errors share no narrower base.
        if isinstance(error.__cause__, KeyboardInterrupt):  # As a compiled module's import ends.
            raise KeyboardInterrupt from None
        if is_out_of_memory(error):
            raise MemoryError from error
        raise ModelLoadError(f"cannot load the encoder {model}: {error}", hint=hint) from error


def _download(name: str, spec: str, entry: Entry) -> Manifest:
    from tercel.models._hub import open_repo

    repo = open_repo(name, entry.work)
    graph = next((path for path in _GRAPHS if path in repo.files), None)
    if graph is None or _TOKENIZER not in repo.files:
        raise repo.offline or ModelLoadError(f"there is no encoder in {name}.", hint=_NEEDED_FILES)
    wanted = (graph, f"{graph}_data", _TOKENIZER, *_LENGTH_SETTINGS)
    files = {path.split("/")[-1]: repo.fetch(path) for path in wanted if path in repo.files}
    return entry.commit(spec, files, source=repo.source)
