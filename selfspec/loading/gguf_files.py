"""Finds a GGUF file, joins its parts, and hands it to transformers."""

import functools
import re
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from transformers import PreTrainedConfig

from selfspec.adapter.snapshots import locate
from selfspec.errors import SelfSpecError
from selfspec.loading.gguf_config import ROPE_TENSORS, Header, complete_config

LAYER_SCALAR = "layer_output_scale.weight"
PART = re.compile(r"-\d{5}(?=-of-(\d{5})\.gguf$)", re.IGNORECASE)


def is_gguf(name: str) -> bool:
    """Such a name is a file's: a path, or a Hub id and the path inside it."""
    return name.lower().endswith(".gguf") and not Path(name).is_dir()


def _parts(name: str, arguments: dict[str, Any]) -> tuple[Path, ...]:
    """All of them, whichever is named."""
    if (path := Path(name)).is_file():
        snapshot, file = locate(path.parent), path.name
    elif path.is_absolute() or len(path.parts) < 3 or path.parent.is_dir():
        raise SelfSpecError(f"There is no file {name}. Give its path, or for the Hub OWNER/REPOSITORY/FILE.gguf.")
    else:
        snapshot, file = locate("/".join(path.parts[:2]), **arguments), "/".join(path.parts[2:])
    part = PART.search(file)
    files = [PART.sub(f"-{number + 1:05}", file) for number in range(int(part[1]))] if part else [file]
    folder = snapshot.fetch(*files)
    return tuple((folder / file).absolute() for file in files)


def _header(name: str, arguments: dict[str, Any]) -> Header:
    parts = _parts(name, arguments)
    return _read_header(parts, tuple((path.stat().st_mtime_ns, path.stat().st_size) for path in parts))


@functools.lru_cache(2)  # a large vocabulary takes seconds to read
def _read_header(parts: tuple[Path, ...], stamps: object) -> Header:
    readers = _open(parts)
    fields = {key: field for key, field in readers[0].fields.items() if len(field.data) < 4096}
    metadata = {key: field.contents() for key, field in fields.items() if field.data}
    if (count := metadata.get("split.count") or 1) != len(parts):
        raise ValueError(f"it is one of {count} parts. Name them NAME-00001-of-{count:05}.gguf and so on.")
    tensors = [tensor for reader in readers for tensor in reader.tensors]
    ropes = {tensor.name: tensor.data.tolist() for tensor in tensors if tensor.name in ROPE_TENSORS}
    sizes = {tensor.name: tensor.n_elements for tensor in tensors if tensor.name not in ROPE_TENSORS}
    with tempfile.TemporaryDirectory() as empty:
        settings = PreTrainedConfig.get_config_dict(empty, gguf_file=str(parts[0]))[0]
    scalars = {tensor.name: tensor.data.item() for tensor in tensors if tensor.name.endswith(LAYER_SCALAR)}
    return Header(metadata, sizes, ropes, settings, scalars)


def _open(parts: tuple[Path, ...]) -> list[Any]:
    try:
        from gguf import GGUFReader
    except ImportError as error:
        raise SelfSpecError("A GGUF file needs: pip install gguf") from error
    try:
        return [GGUFReader(path) for path in parts]
    except (IndexError, KeyError, ValueError) as error:
        raise ValueError(f"it is damaged or cut short ({error}). Download it again.") from error


def gguf_config(name: str, arguments: dict[str, Any]) -> Any:
    return complete_config(_header(name, arguments))


@contextmanager
def gguf_place(name: str, arguments: dict[str, Any], is_whole: bool) -> Iterator[tuple[str, dict[str, Any]]]:
    """An empty folder and the file's full path, so that transformers takes nothing that lies beside the file."""
    parts = _parts(name, arguments)
    with tempfile.TemporaryDirectory() as folder:
        file = _join(parts, Path(folder, "joined.gguf")) if is_whole and len(parts) > 1 else parts[0]
        yield folder, {"gguf_file": str(file)}


def _join(parts: tuple[Path, ...], path: Path) -> Path:
    """transformers reads one file only."""
    from gguf import GGUFWriter

    readers = _open(parts)
    writer = GGUFWriter(path, readers[0].fields["general.architecture"].contents())
    for key, field in readers[0].fields.items():
        if field.data and not key.startswith(("GGUF.", "split.", "general.architecture", "general.alignment")):
            writer.add_key_value(key, field.contents(), *field.types[:2])
    for tensor in (tensor for reader in readers for tensor in reader.tensors):
        writer.add_tensor(tensor.name, tensor.data, raw_dtype=tensor.tensor_type)
    try:
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
    except OSError as error:
        raise SelfSpecError(
            f"Cannot join the parts of {parts[0].name} in {path.parent} ({error}). Set TMPDIR to a larger disk."
        ) from error
    finally:
        writer.close()
    return path


def restore_scalars(name: str, arguments: dict[str, Any], model: Any) -> set[str]:
    """Gemma 4 scales each layer's output, which transformers seeks under another name. Returns the keys set."""
    stored = _header(name, arguments).scalars
    scalars = {f"model.layers.{key.split('.')[1]}.layer_scalar": value for key, value in stored.items()}
    for key, buffer in model.named_buffers():
        if key in scalars:
            buffer.fill_(scalars[key])
    return set(scalars)


def check_all_used(name: str, arguments: dict[str, Any], model: Any) -> None:
    """transformers skips, without a word, the tensors for which the model has no place."""
    depth, sizes = model.config.num_hidden_layers, _header(name, arguments).sizes
    sharing = range(depth - getattr(model.config, "num_kv_shared_layers", 0), depth)  # take others' keys and values
    idle = ("output.weight", *(f"blk.{layer}.attn_{role}" for layer in sharing for role in "kv"))
    native = [key for key in sizes if key.startswith("blk.") and int(key.split(".")[1]) >= depth]  # an MTP head's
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
    if _is_expanded(model) and (quantizer := getattr(model, "hf_quantizer", None)):
        quantizer.remove_quantization_config(model)
