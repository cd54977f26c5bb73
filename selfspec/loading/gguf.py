"""Finds the files of a GGUF model, reads their headers, and writes those tensors that are to be loaded."""

import functools
import re
import tempfile
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy
from transformers import PreTrainedConfig

from selfspec.errors import SelfSpecError
from selfspec.loading.hub import locate

ROPE_TENSORS = ("rope_freqs.weight", "rope_factors_short.weight", "rope_factors_long.weight")
LAYER_SCALAR = "layer_output_scale.weight"
PART = re.compile(r"-\d{5}(?=-of-(\d{5})\.gguf$)", re.IGNORECASE)


@dataclass(frozen=True)
class Stored:
    """This says where a tensor lies, and how."""

    path: Path
    offset: int
    shape: tuple[int, ...]  # of a quantised one's bytes
    dtype: Any  # numpy's
    kind: Any  # llama.cpp's, such as Q4_K


@dataclass(frozen=True)
class Header:
    metadata: dict[str, Any]  # without long lists, such as the vocabulary
    types: dict[str, list[Any]]  # of those values
    stored: dict[str, Stored]
    sizes: dict[str, int]  # of the weights, over all parts
    ropes: dict[str, list[float]]
    settings: dict[str, Any]  # as transformers reads them
    scalars: dict[str, float]  # by which layers scale their output

    def get(self, key: str, default: Any = None) -> Any:
        return self.metadata.get(f"{self.metadata['general.architecture']}.{key}", default)


def is_gguf(name: str) -> bool:
    """Such a name is a file's: a path, or a Hub id and the path inside it."""
    return name.lower().endswith(".gguf") and not Path(name).is_dir()


def _parts(name: str, arguments: dict[str, Any]) -> tuple[Path, ...]:
    """Returns all of a model's files, whichever is named."""
    path = Path(name)
    if path.is_file():
        snapshot = locate(path.parent)
        file = path.name
    elif path.is_absolute() or len(path.parts) < 3 or path.parent.is_dir():
        raise SelfSpecError(f"There is no file {name}. Give its path, or for the Hub OWNER/REPOSITORY/FILE.gguf.")
    else:
        snapshot = locate("/".join(path.parts[:2]), **arguments)
        file = "/".join(path.parts[2:])
    part = PART.search(file)
    files = [PART.sub(f"-{number + 1:05}", file) for number in range(int(part[1]))] if part else [file]
    folder = snapshot.fetch(*files)
    return tuple((folder / file).absolute() for file in files)


def read_header(name: str, arguments: dict[str, Any]) -> Header:
    parts = _parts(name, arguments)
    return _read_header(parts, tuple((path.stat().st_mtime_ns, path.stat().st_size) for path in parts))


@functools.lru_cache(2)  # a large vocabulary takes seconds to read
def _read_header(parts: tuple[Path, ...], stamps: object) -> Header:
    readers = _open(parts)
    fields = {key: field for key, field in readers[0].fields.items() if len(field.data) < 4096}
    metadata = {key: field.contents() for key, field in fields.items() if field.data}
    count = metadata.get("split.count") or 1
    if count != len(parts):
        raise ValueError(f"it is one of {count} parts. Name them NAME-00001-of-{count:05}.gguf and so on.")
    tensors = [tensor for reader in readers for tensor in reader.tensors]
    ropes = {tensor.name: tensor.data.tolist() for tensor in tensors if tensor.name in ROPE_TENSORS}
    sizes = {tensor.name: tensor.n_elements for tensor in tensors if tensor.name not in ROPE_TENSORS}
    scalars = {tensor.name: tensor.data.item() for tensor in tensors if tensor.name.endswith(LAYER_SCALAR)}
    types = {key: field.types for key, field in fields.items()}
    stored = {
        tensor.name: Stored(path, tensor.data_offset, tensor.data.shape, tensor.data.dtype, tensor.tensor_type)
        for path, reader in zip(parts, readers, strict=True)
        for tensor in reader.tensors
    }
    del readers, fields, tensors  # which take hundreds of megabytes, as transformers' own reader is about to
    return Header(metadata, types, stored, sizes, ropes, _read_settings(parts[0], metadata), scalars)


def _read_settings(path: Path, metadata: dict[str, Any]) -> dict[str, Any]:
    try:
        with tempfile.TemporaryDirectory() as empty:
            return PreTrainedConfig.get_config_dict(empty, gguf_file=str(path))[0]
    except ValueError as error:
        if "not supported yet" not in str(error):
            raise
        source = metadata.get("general.source.url") or metadata.get("general.name") or "the model"
        raise ValueError(
            f"its architecture is {metadata['general.architecture']}, and GGUF files are read only for "
            f"{', '.join(readable_architectures())}. Load the original checkpoint of {source}, in safetensors; "
            "quantize= then makes it small."
        ) from error


def readable_architectures() -> list[str]:
    """Lists those that transformers reads. Its own lists also hold some names that are no decoders."""
    from transformers.integrations.gguf import GGUF_CONFIG_ARCHS
    from transformers.modeling_gguf_pytorch_utils import GGUF_SUPPORTED_ARCHITECTURES

    return sorted({*GGUF_SUPPORTED_ARCHITECTURES, *GGUF_CONFIG_ARCHS} - {"general", "tokenizer", "t5", "umt5"})


def layer_of(tensor: str) -> int | None:
    return int(tensor.split(".")[1]) if tensor.startswith("blk.") else None


def _open(parts: tuple[Path, ...]) -> list[Any]:
    try:
        from gguf import GGUFReader
    except ImportError as error:
        raise SelfSpecError("A GGUF file needs: pip install gguf") from error
    try:
        return [GGUFReader(path) for path in parts]
    except (IndexError, KeyError, ValueError) as error:
        raise ValueError(f"it is damaged or cut short ({error}). Download it again.") from error


@contextmanager
def gguf_place(name: str, arguments: dict[str, Any], tensors: Collection[str]) -> Iterator[tuple[str, dict[str, Any]]]:
    """Yields an empty folder, so that transformers takes nothing that lies beside the file, and a file's full path.

    With no `tensors` that is the one which holds the tokenizer. Otherwise it holds just those.
    """
    parts = _parts(name, arguments)
    with tempfile.TemporaryDirectory() as folder, _keeping_name_maps():
        file = parts[0]
        if tensors and (len(parts) > 1 or len(tensors) < len(read_header(name, arguments).sizes)):
            file = _write(read_header(name, arguments), tensors, Path(folder, "tensors.gguf"))
        yield folder, {"gguf_file": str(file)}


@contextmanager
def _keeping_name_maps() -> Iterator[None]:
    """transformers has gguf build the same table of names for each module, which is most of a small model's load."""
    import gguf

    build = gguf.get_tensor_name_map
    gguf.get_tensor_name_map = functools.cache(build)
    try:
        yield
    finally:
        gguf.get_tensor_name_map = build


def _write(header: Header, tensors: Collection[str], path: Path) -> Path:
    """transformers reads one file only, and all of it. The tokenizer is left out, since it is slow to read."""
    from gguf import GGUFWriter

    writer = GGUFWriter(path, header.metadata["general.architecture"])
    for key, value in header.metadata.items():
        if not key.startswith(("GGUF.", "split.", "general.architecture", "general.alignment")):
            writer.add_key_value(key, value, *header.types[key][:2])
    if header.get("vocab_size") is None:
        writer.add_vocab_size(header.settings["vocab_size"])
    for key in tensors:
        stored = header.stored[key]
        values = numpy.memmap(stored.path, stored.dtype, "r", stored.offset, stored.shape)
        writer.add_tensor(key, values, raw_dtype=stored.kind)
    try:
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
    except OSError as error:
        raise SelfSpecError(
            f"Cannot write a copy of the GGUF file's tensors to {path.parent} ({error}). Set TMPDIR to a larger disk."
        ) from error
    finally:
        writer.close()
    return path


def restore_scalars(name: str, arguments: dict[str, Any], model: Any) -> set[str]:
    """Gemma 4 scales each layer's output, which transformers seeks under another name. Returns the keys set."""
    stored = read_header(name, arguments).scalars
    scalars = {f"model.layers.{layer_of(key)}.layer_scalar": value for key, value in stored.items()}
    for key, buffer in model.named_buffers():
        if key in scalars:
            buffer.fill_(scalars[key])
    return set(scalars)


def check_all_used(name: str, arguments: dict[str, Any], model: Any) -> None:
    """transformers skips, without a word, the tensors for which the model has no place."""
    depth = model.config.num_hidden_layers
    sizes = read_header(name, arguments).sizes
    sharing = range(depth - getattr(model.config, "num_kv_shared_layers", 0), depth)  # take others' keys and values
    idle = ("output.weight", *(f"blk.{layer}.attn_{role}" for layer in sharing for role in "kv"))
    native = [key for key in sizes if (layer_of(key) or 0) >= depth]  # an MTP head's
    stored = sum(size for key, size in sizes.items() if not (key.startswith(idle) or key in native))
    loaded = sum(weight.numel() for key, weight in model.state_dict().items() if key != "lm_head.weight")
    if stored > loaded and _is_expanded(model):
        raise SelfSpecError(
            f"{name} holds {stored - loaded:,} weights that transformers cannot place, so it would run as another "
            "model. Load the safetensors from which it was made."
        )


def _is_expanded(model: Any) -> bool:
    return all(weight.is_floating_point() for weight in model.parameters())


def unmark(model: Any) -> None:
    """transformers calls the model quantised, even when it has expanded every weight."""
    quantizer = getattr(model, "hf_quantizer", None)
    if quantizer and _is_expanded(model):
        quantizer.remove_quantization_config(model)
