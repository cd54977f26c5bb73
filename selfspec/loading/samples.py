"""Tells whether two names stand for the same weights, from a few stored values. Nothing is downloaded whole."""

import json
import math
import struct
from contextlib import suppress
from typing import Any

import torch
from huggingface_hub import get_session, hf_hub_url
from huggingface_hub.utils import build_hf_headers
from torch import Tensor

from selfspec.loading.hub import PATIENCE, Snapshot, locate

WEIGHTS_FILE = "model.safetensors"
INDEX_FILE = "model.safetensors.index.json"
DTYPES = {"BF16": torch.bfloat16, "F16": torch.float16, "F32": torch.float32}
EMBEDDINGS = ("embed_tokens.weight", "wte.weight", "word_embeddings.weight")
VALUES = 2048  # from the start of each tensor
MOST_TENSORS = 16  # of one layer
MOST_HEADER_BYTES = 1 << 25
# Storing a value in 16 bits may change it by this share, or by so much near zero.
ROUNDING = 2**-8
SMALLEST = 1e-7


def have_same_weights(first: dict[str, Tensor], second: dict[str, Tensor]) -> bool | None:
    """Compares two results of `stored_samples`.

    It returns None if they cannot tell, as when one is quantised and the rest agrees.
    """
    shared = first.keys() & second.keys()
    if not all(is_rounded_from(first[key], second[key]) for key in shared):
        return False
    return True if any(not key.endswith(EMBEDDINGS) for key in shared) else None


def is_rounded_from(first: Tensor, second: Tensor) -> bool:
    size = min(len(first), len(second))
    return torch.allclose(first[:size], second[:size], rtol=ROUNDING + 2**-11, atol=SMALLEST)


def stored_samples(name: str, arguments: dict[str, Any]) -> dict[str, Tensor]:
    """Reads the first values of the embedding and of the middle layer's matrices, or none if they cannot be read."""
    with suppress(Exception):  # the model may be gone, gated or in another format, or the Hub out of reach
        snapshot = locate(name, **arguments)
        files = _files_by_tensor(snapshot)
        keys = _chosen(list(files), _depth(snapshot))
        headers = {file: _header(snapshot, file) for file in {files[key] for key in keys}}
        samples = {key: _sample(snapshot, files[key], *headers[files[key]], key) for key in keys}
        return {key: sample for key, sample in samples.items() if sample is not None}
    return {}


def _depth(snapshot: Snapshot) -> int:
    config = json.loads((snapshot.fetch("config.json") / "config.json").read_bytes())
    text = config.get("text_config") or config
    return text.get("num_hidden_layers") or text["n_layer"]


def _files_by_tensor(snapshot: Snapshot) -> dict[str, str]:
    if snapshot.has(WEIGHTS_FILE):
        return dict.fromkeys(_header(snapshot, WEIGHTS_FILE)[0], WEIGHTS_FILE)
    return json.loads((snapshot.fetch(INDEX_FILE) / INDEX_FILE).read_bytes())["weight_map"]


def _chosen(keys: list[str], depth: int) -> list[str]:
    """A mixture's experts have the longest names, and so come last."""
    keys = [key for key in keys if "vis" not in key and "audio" not in key]
    middle = [key for key in keys if key.endswith(".weight") and _layer_of(key) == str(depth // 2)]
    middle.sort(key=lambda key: (key.count("."), key))
    return [key for key in keys if key.endswith(EMBEDDINGS)] + middle[:MOST_TENSORS]


def _layer_of(key: str) -> str | None:
    return next(filter(str.isdecimal, key.split(".")), None)


def _header(snapshot: Snapshot, file: str) -> tuple[dict[str, Any], int]:
    """Returns what a safetensors file says of each tensor, and where their values begin."""
    (size,) = struct.unpack("<Q", _read(snapshot, file, 0, 8))
    return json.loads(_read(snapshot, file, 8, min(size, MOST_HEADER_BYTES))), 8 + size


def _sample(snapshot: Snapshot, file: str, header: dict[str, Any], start: int, key: str) -> Tensor | None:
    """It skips a quantised matrix, and a norm, which some quantisers rescale."""
    entry = header[key]
    if entry["dtype"] not in DTYPES or len(entry["shape"]) != 2:
        return None
    dtype = DTYPES[entry["dtype"]]
    size = min(VALUES, math.prod(entry["shape"])) * dtype.itemsize
    content = _read(snapshot, file, start + entry["data_offsets"][0], size)
    return torch.frombuffer(bytearray(content), dtype=dtype).float()


def _read(snapshot: Snapshot, file: str, start: int, size: int) -> bytes:
    path = snapshot.folder / file
    if path.exists() or snapshot.listed is None:
        with path.open("rb") as opened:
            opened.seek(start)
            return opened.read(size)
    url = hf_hub_url(snapshot.name, file, subfolder=snapshot.subfolder, revision=snapshot.root.name)
    headers = build_hf_headers(token=snapshot.hub.get("token")) | {"Range": f"bytes={start}-{start + size - 1}"}
    with get_session().stream("GET", url, headers=headers, timeout=PATIENCE, follow_redirects=True) as response:
        if response.status_code != 206:
            raise OSError(f"{file} is not served in parts")
        return response.read()
