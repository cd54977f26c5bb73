"""The names that a request's `model` can give: one set of weights, under one LoRA or none."""

import itertools
import logging
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from safetensors.torch import load_file, save_file
from torch import Tensor

from selfspec.adapter.config import check_architecture
from selfspec.adapter.files import Adapter
from selfspec.adapter.hub import find_adapter, find_base, find_carried
from selfspec.errors import SelfSpecError
from selfspec.loading.base import load_config, load_tokenizer
from selfspec.loading.ends import named_ends
from selfspec.loading.fine_tunes import fetch_fine_tune
from selfspec.loading.hub import HUB_ARGUMENTS, explained, locate, pick
from selfspec.model import SelfSpecModel, ends_of, runtime_of, source_of
from selfspec.models.changes import Checksums
from selfspec.models.packing import is_packed, is_quantized
from selfspec.models.read_only import UNCHANGEABLE
from selfspec.server.errors import ApiError

logger = logging.getLogger(__name__)

BASE = "base"  # the name of a base that has only a path
WEIGHTS = "adapter_model.safetensors"
REWRITES = "changes its base's weights"
# Where the language model lies in a text-only class, and in a wrapper that also takes images.
ALONE, WRAPPED = "model.", "model.language_model."
KEEPS_BASE = (True, False, "gaussian", "eva", "orthogonal")  # the values of init_lora_weights that do
Stamp = set[tuple[Path, int, int, int]]  # each file, with its inode, size and time


class NeedsStockWeights(SelfSpecError):
    """A LoRA writes to weights that are packed, or would unpack them in every pass."""


@dataclass(frozen=True, eq=False)
class Served:
    """Names with the same LoRA, or with none, are equal, so the scheduler answers them in the same passes."""

    name: str
    tokenizer: Any  # a fine-tune may bring its own chat template
    lora: str | None  # its name in peft
    ends: tuple[int, ...]  # every end of turn that its files name
    head: Adapter | None = None  # one that was trained for it, in place of the model's
    path: str | None = None  # of its LoRA, or of that head
    stamps: Mapping[Path, Stamp] = field(default_factory=dict)  # of the folders that it was loaded from

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Served) and self.lora == other.lora

    def __hash__(self) -> int:
        return hash(self.lora)

    @property
    def has_changed(self) -> bool:
        return any(_stamp(folder) != stamp for folder, stamp in self.stamps.items())


class ServedModels:
    def __init__(self, model: SelfSpecModel, name: str, loras: Mapping[str, str], is_renamed: bool = False) -> None:
        """`loras` has a folder or a Hub id for each further name. A model that `is_renamed` answers to no path."""
        self.model, self._tuned, self._source = model, runtime_of(model).tuned, source_of(model)
        self._active = self._tuned.active_adapter if self._tuned else None
        self.served = {name: Served(name, model.tokenizer, self._active, ends_of(model))}
        self._unlisted: dict[str, Served] = {}
        if obstacle := self._obstacle_to_base():
            if loras:
                raise SelfSpecError(f"{name} {obstacle}, so no other LoRA can share its base. Leave out --lora.")
            logger.warning("%s %s, so its base is not served beside it.", name, obstacle)
            return
        self._base_name, tokenizer = self._base()
        self._base_tokenizer, self._keys = tokenizer, (f"served_{number}" for number in itertools.count())
        if self._tuned:
            self.served[name] = replace(self.served[name], path=self._source.name, stamps=_stamps(self._source.name))
        ends = named_ends(model.base, tokenizer)
        if not Path(self._base_name).exists():
            self.served.setdefault(self._base_name, Served(self._base_name, tokenizer, None, ends))
        else:  # clients are not told where its files lie
            base = Served(BASE, tokenizer, None, ends) if self._tuned else self.served[name]
            self.served.setdefault(base.name, base)
            self._unlisted = {} if is_renamed else {self._base_name: base}
        for lora, path in loras.items():
            if lora in self.served:
                raise SelfSpecError(f"Two models are named {lora}. Give --lora another name.")
            self.served[lora] = self._load(lora, path)

    def find(self, name: str | None) -> Served:
        """With no name, the model that the server was started with."""
        for known, served in (*self.served.items(), *self._unlisted.items()):
            if name is None or name.rstrip("/") == known.rstrip("/"):
                return served
        message = f"No model has that name. Choose from: {', '.join(self.served)}."
        raise ApiError(message, "model", 404, "model_not_found")

    def activate(self, served: Served) -> None:
        if served.lora != self._active:
            self._switch(served.lora)

    def describe(self, served: Served) -> str:
        """How it runs, and what drafts for it. Only the model's thread may ask."""
        self.activate(served)
        (runtime := runtime_of(self.model)).draft_with(served.head)
        runtime.follow_model()
        backend, adapter = runtime.backend, runtime.adapter
        if backend.traits.same_bits_in_any_tree:
            path = "on the CPU kernel"
        else:
            path = (
                "on CUDA graphs" if backend.recorder else f"through the model's own layers on {backend.parts.device}"
            )
        if adapter:
            drafts = (
                f"the {adapter.config.kind.title} that was trained for {adapter.config.base.name or 'a local model'}"
            )
        else:
            drafts = "the head among the model's files" if runtime.heads else "a 4-bit copy" if backend.low_bit else ""
        return f"{served.name} runs {path}, and drafts with {drafts + ' and with ' if drafts else ''}n-gram lookup."

    def load_again(self, served: Served) -> Served:
        """Under a new key, so that `served` stays as it is. Only the model's thread may, while nothing runs."""
        assert served.path is not None
        return self._load(served.name, served.path, is_running=True)

    def put(self, served: Served) -> None:
        self.served = self.served | {served.name: served}  # a new table, since other threads read the old one

    def unload(self, key: str | None) -> None:
        """Only the model's thread may, while nothing runs."""
        with suppress(ValueError):  # one that failed to load may never have got in
            self._tuned.delete_adapter(key)
        self._switch(None)

    def _switch(self, lora: str | None) -> None:
        if lora is None:
            self._tuned.disable_adapter_layers()
        else:
            self._tuned.enable_adapter_layers()
            self._tuned.set_adapter(lora, inference_mode=True)
        self._active = lora

    def _obstacle_to_base(self) -> str | None:
        if self._tuned is None:
            return "holds both weights and an adapter" if hasattr(self.model.base, "peft_config") else None
        base = load_config(self._source.name, **self._source.arguments).get_text_config()
        if base.vocab_size != self.model.config.get_text_config().vocab_size:
            return "adds tokens"
        return REWRITES if self._tuned.rewrote_base else _obstacle_to_switching(self._tuned.active_peft_config)

    def _base(self) -> tuple[str, Any]:
        """Its name and its tokenizer."""
        if self._tuned is None:
            return self._source.name, self.model.tokenizer
        config = self._tuned.active_peft_config
        place = self._source.arguments | {"revision": config.revision, "subfolder": None}
        name = config.base_model_name_or_path
        try:
            return name, load_tokenizer(name, **place)
        except SelfSpecError:  # only the fine-tune has one
            return name, self.model.tokenizer

    def _load(self, name: str, given: str, is_running: bool = False) -> Served:
        """`given` is a LoRA, or a head that was trained for one."""
        from peft import PeftConfig

        arguments, stamps = self._source.arguments | {"revision": None, "subfolder": None}, _stamps(given)
        if head := find_adapter(given, **pick(arguments, HUB_ARGUMENTS)):
            path, place = find_base(head, given)
            arguments, stamps = arguments | pick(place, ("revision",)), stamps | _stamps(path)
        else:
            path, head = given, find_carried(given, **arguments)
        if head:
            check_architecture(head.config.base, self.model.config)
        snapshot = locate(path, **arguments)
        with explained(path):
            for file in ("adapter_config.json", WEIGHTS):
                if not snapshot.has(file):
                    what = path if path == given else f"{given} is a head for {path}, which"
                    raise snapshot.obstacle or SelfSpecError(
                        f"{what} is not a LoRA: it has no {file}. Check the path."
                    )
            folder = fetch_fine_tune(snapshot)
            config = PeftConfig.from_pretrained(str(folder))
            tensors = load_file(folder / WEIGHTS)
        if obstacle := _obstacle_to_switching(config):
            raise _cannot_share(path, obstacle)
        if not all(tensor.isfinite().all() for tensor in tensors.values()):
            raise SelfSpecError(f"{path} holds weights that are not finite. Train or save it again.")
        if is_running and _may_touch_base(config, tensors):
            raise SelfSpecError(f"{path} may write to the base's weights as it loads. Restart the server to load it.")
        if (
            (config.use_dora or config.target_parameters)
            and is_packed(base := self.model.base)
            and not is_quantized(base)
        ):
            raise NeedsStockWeights(
                f"{path} reads the base's weights, which are packed. Restart the server to load it."
            )
        has_tokenizer = snapshot.matching("tokenizer*", "chat_template.*")
        tokenizer = load_tokenizer(path, **arguments) if has_tokenizer else self._base_tokenizer
        key = next(self._keys)  # it becomes a module's name, so a user's name might not do
        served = Served(name, tokenizer, key, named_ends(self.model.base, tokenizer, path, **arguments))
        checksums = Checksums(self.model.base)
        with explained(path), _fitted(folder, tensors, self.model.base) as fitted:
            self._attach(key, fitted, path)
        if checksums.have_changed():
            raise _cannot_share(path, REWRITES)
        if (theirs := config.base_model_name_or_path) not in (None, self._base_name):
            logger.warning("%s was trained on %s, but runs on %s.", path, theirs, self._base_name)
        return replace(served, head=head, path=given, stamps=stamps)

    def _attach(self, key: str, folder: str, path: str) -> None:
        from peft import PeftModelForCausalLM

        loading: dict[str, Any] = {"adapter_name": key, "torch_device": "cpu", "strict_adapter_check": "error"}
        try:
            if self._tuned is None:
                self._tuned = PeftModelForCausalLM.from_pretrained(self.model.base, folder, **loading)
            else:
                self._tuned.load_adapter(folder, **loading)
            self._switch(key)
        except Exception as error:
            if self._tuned is not None:
                self.unload(key)
            kind = NeedsStockWeights if UNCHANGEABLE in str(error) else SelfSpecError
            raise kind(
                f"The LoRA {path} cannot be added to {self._base_name} ({' '.join(str(error).split())[:250]}). "
                "If it has another base or adds tokens, serve it with --model."
            ) from error


def _obstacle_to_switching(config: Any) -> str | None:
    if config.peft_type != "LORA" or config.alora_invocation_tokens:
        return "is not a plain LoRA"
    return "repeats its base's layers" if config.layer_replication else None


def _cannot_share(path: str, obstacle: str) -> SelfSpecError:
    return SelfSpecError(f"{path} {obstacle}, so it cannot share a base. Serve it with --model.")


def _may_touch_base(config: Any, tensors: Mapping[str, Tensor]) -> bool:
    """Checksums tell only afterwards, which is too late for a server that must go on."""
    has_other_tensors = any(".lora_" not in key for key in tensors)
    return has_other_tensors or config.init_lora_weights not in KEEPS_BASE or bool(config.kasa_config)


def _stamps(path: str) -> dict[Path, Stamp]:
    """Nothing, for a Hub id."""
    return {Path(path): _stamp(Path(path))} if Path(path).is_dir() else {}


def _stamp(folder: Path) -> Stamp:
    stamp: Stamp = set()
    for file in (*folder.glob("*.*"), *folder.glob("*/*.safetensors")):
        with suppress(OSError):  # it is being replaced
            stamp.add((file, (status := file.stat()).st_ino, status.st_size, status.st_mtime_ns))
    return stamp


@contextmanager
def _fitted(folder: Path, tensors: dict[str, Tensor], base: Any) -> Iterator[str]:
    """The LoRA's folder, or a copy under the names of `base` if just one of the two knows the model as a wrapper."""
    from peft import PeftConfig

    start = "base_model.model."
    is_wrapped = any(name.startswith(WRAPPED) for name, _ in base.named_modules())
    theirs, ours = (ALONE, WRAPPED) if is_wrapped else (WRAPPED, ALONE)
    if is_wrapped == any(key.startswith(start + WRAPPED) for key in tensors):
        yield str(folder)
        return
    # Text never passes through the parts that take images.
    kept = (key for key in tensors if key.startswith(start + theirs) or not key.startswith(start + ALONE))
    tensors = {key.replace(start + theirs, start + ours): tensors[key] for key in kept}
    config: Any = PeftConfig.from_pretrained(str(folder))
    # By their whole names, since a short one such as q_proj may match in those parts too.
    targets = {key.removeprefix(start).partition(".lora_")[0] for key in tensors if ".lora_" in key}
    if not config.target_parameters:
        config.target_modules, config.layers_to_transform, config.layers_pattern = targets, None, None
    for name in ("rank_pattern", "alpha_pattern"):
        setattr(config, name, {key.replace(theirs, ours, 1): value for key, value in getattr(config, name).items()})
    for name in ("modules_to_save", "target_parameters"):
        setattr(config, name, [key.replace(theirs, ours, 1) for key in getattr(config, name) or ()] or None)
    with tempfile.TemporaryDirectory() as copy:
        config.save_pretrained(copy)
        save_file(tensors, Path(copy, WEIGHTS))
        yield copy
