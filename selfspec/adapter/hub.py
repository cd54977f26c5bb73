"""Finds adapters in folders, on the Hub and inside this package."""

from contextlib import suppress
from dataclasses import replace
from pathlib import Path, PurePosixPath
from typing import Any

from huggingface_hub import metadata_load

from selfspec.adapter.card import CARD_FILE
from selfspec.adapter.config import Base
from selfspec.adapter.files import CONFIG_FILE, Adapter, data_files, load_adapter, read_config
from selfspec.adapter.fingerprint import is_related
from selfspec.adapter.hub_errors import explained
from selfspec.adapter.snapshots import MODEL_CONFIGS as MODEL_CONFIGS
from selfspec.adapter.snapshots import Snapshot, asking_once, cached_root, locate, pick
from selfspec.errors import SelfSpecError
from selfspec.models.parts import ModelParts
from selfspec.quoting import shell

BUNDLED = Path(__file__).with_name("bundled")
ADAPTER_FOLDER = "selfspec"  # inside an exported model


def find_adapter(name: str | Path, revision: str | None = None, **hub: Any) -> Adapter | None:
    """The adapter in this folder or repository, or None if it holds something else."""
    if Path(name).is_file() or (str(name).lower().endswith(".gguf") and str(name).count("/") > 1):
        return None
    snapshot = locate(name, revision=revision, **hub)
    if snapshot.has(CONFIG_FILE) and revision is not None and Path(name).is_dir():
        raise SelfSpecError(f"{name} is a folder, so it has no revision {revision!r}. Leave the revision out.")
    return _adapter_in(snapshot)


def find_carried(name: str, **arguments: Any) -> Adapter | None:
    """The adapter that `selfspec export` has put beside a model's weights."""
    snapshot = locate(name, **arguments)
    return _adapter_in(replace(snapshot, subfolder=PurePosixPath(snapshot.subfolder, ADAPTER_FOLDER).as_posix()))


def _adapter_in(snapshot: Snapshot) -> Adapter | None:
    if not snapshot.has(CONFIG_FILE):
        return None
    if not Path(snapshot.name).is_dir():
        snapshot.fetch(*data_files(read_config(snapshot.fetch(CONFIG_FILE))), *snapshot.matching(CARD_FILE))
    return load_adapter(snapshot.folder)


def find_base(adapter: Adapter, name: str | Path) -> tuple[str, dict[str, Any]]:
    """The model that the adapter `name` was made for, and the arguments with which its files are found."""
    base = adapter.config.base
    if base.name is None or (base.is_local and not Path(base.name).exists()):
        raise SelfSpecError(
            f"The base of {name} was a local model, which is not here. Name it: "
            f"from_pretrained({str(name)!r}, base=...), or --model BASE --adapter {shell(name)}."
        )
    return base.name, pick({"revision": base.revision, "moved_from": adapter.moved_from}, ("revision", "moved_from"))


@asking_once()
def open_adapter(name: str | Path, revision: str | None = None, **hub: Any) -> Adapter:
    """A base's name, with or without its owner, stands for its bundled adapter."""
    bases = bundled()
    if revision is None and not Path(name, CONFIG_FILE).exists():
        for folder, base in bases.items():
            if str(name).casefold() in (str(base.name).casefold(), folder.name.casefold()):
                return load_adapter(folder)
    if adapter := find_adapter(name, revision, **hub):
        return adapter
    if not Path(name).is_file() and (obstacle := locate(name, revision=revision, **hub).obstacle):
        with explained(str(name)):
            raise obstacle
    raise SelfSpecError(
        f"{name} is not a selfspec adapter: there is no {CONFIG_FILE}. `selfspec train` makes adapters, "
        f"and these names stand for bundled ones: {', '.join(str(base.name) for base in bases.values())}."
    )


def cached_commit(model: str, revision: str | None = None, cache_dir: str | None = None) -> str | None:
    """Of a model or a fine-tune that has been downloaded."""
    root = None if Path(model).exists() else cached_root(model, revision, cache_dir)
    return root.name if root else None


def bundled() -> dict[Path, Base]:
    """The folder of each adapter in this package, and its base."""
    return {path.parent: read_config(path.parent).base for path in sorted(BUNDLED.glob(f"*/{CONFIG_FILE}"))}


def find_bundled(parts: ModelParts) -> Adapter | None:
    """The one that was made for this model, or for the model of which this is a fine-tune."""
    for folder, base in bundled().items():
        if is_related(base.fingerprint, parts):
            return load_adapter(folder).with_vocabulary(parts.config.vocab_size)
    return None


def find_license(model: str, revision: str | None = None) -> str | None:
    """From the model's card, if it has one that can be reached."""
    with suppress(Exception):  # a finished run must not be lost over this
        name = (metadata_load(locate(model, revision=revision).fetch(CARD_FILE) / CARD_FILE) or {}).get("license")
        return name if isinstance(name, str) else None
    return None
