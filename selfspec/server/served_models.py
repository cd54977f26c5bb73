"""The names that a request's `model` can give: one set of weights, under one LoRA or none."""

import logging
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from safetensors.torch import load_file, save_file
from transformers import GenerationConfig

from selfspec.errors import SelfSpecError
from selfspec.loading.base import load_config, load_tokenizer
from selfspec.loading.fine_tunes import fetch_fine_tune
from selfspec.loading.gguf import is_gguf
from selfspec.loading.hub import explained, locate
from selfspec.model import SelfSpecModel, runtime_of, source_of
from selfspec.models.changes import Checksums
from selfspec.models.read_only import UNCHANGEABLE
from selfspec.server.errors import ApiError

logger = logging.getLogger(__name__)

BASE = "base"  # the name of a base that has only a path
WEIGHTS = "adapter_model.safetensors"
REWRITES = "changes its base's weights"
# Where the language model lies in a text-only class, and in a wrapper that also takes images.
ALONE, WRAPPED = "model.", "model.language_model."


class NeedsStockWeights(SelfSpecError):
    """A LoRA writes to weights that are packed."""


@dataclass(frozen=True, eq=False)
class Served:
    name: str
    tokenizer: Any  # a fine-tune may bring its own chat template
    lora: str | None  # its name in peft
    ends: tuple[int, ...]  # every end of turn that its files name


class ServedModels:
    def __init__(self, model: SelfSpecModel, name: str, loras: Mapping[str, str], is_renamed: bool = False) -> None:
        """`loras` has a folder or a Hub id for each further name. A model that `is_renamed` answers to no path."""
        self.model, self._tuned, self._source = model, runtime_of(model).tuned, source_of(model)
        self._active = self._tuned.active_adapter if self._tuned else None
        own = _named_ends(self._source.name, self._source.arguments) if self._tuned else []
        self.served = {name: self._served(name, model.tokenizer, self._active, own)}
        self._unlisted: dict[str, Served] = {}
        if obstacle := self._obstacle_to_base():
            if loras:
                raise SelfSpecError(f"{name} {obstacle}, so no other LoRA can share its base. Leave out --lora.")
            logger.warning("%s %s, so its base is not served beside it.", name, obstacle)
            return
        self._base_name, tokenizer = self._base()
        if not Path(self._base_name).exists():
            self.served.setdefault(self._base_name, self._served(self._base_name, tokenizer, None))
        else:  # clients are not told where its files lie
            base = self._served(BASE, tokenizer, None) if self._tuned else self.served[name]
            self.served.setdefault(base.name, base)
            self._unlisted = {} if is_renamed else {self._base_name: base}
        for lora, path in loras.items():
            if lora in self.served:
                raise SelfSpecError(f"Two models are named {lora}. Give --lora another name.")
            self.served[lora] = self._load(lora, path, tokenizer)

    def find(self, name: str | None) -> Served:
        """With no name, the model that the server was started with."""
        for known, served in (*self.served.items(), *self._unlisted.items()):
            if name is None or name.rstrip("/") == known.rstrip("/"):
                return served
        message = f"No model has that name. Choose from: {', '.join(self.served)}."
        raise ApiError(message, "model", 404, "model_not_found")

    def activate(self, served: Served) -> None:
        if served.lora == self._active:
            return
        if served.lora is None:
            self._tuned.disable_adapter_layers()
        else:
            self._tuned.enable_adapter_layers()
            self._tuned.set_adapter(served.lora, inference_mode=True)
        self._active = served.lora

    def _served(self, name: str, tokenizer: Any, lora: str | None, own_ends: Any = ()) -> Served:
        ends = [*_listed(self.model.generation_config.eos_token_id), *own_ends, *_listed(tokenizer.eos_token_id)]
        ends += _listed(getattr(tokenizer, "eot_token_id", None))
        # A config that names none has its class's default, which may be any word of this vocabulary.
        configured = _listed(getattr(self.model.config.get_text_config(), "eos_token_id", None))
        ends += [token for token in configured if token in tokenizer.added_tokens_decoder]
        return Served(name, tokenizer, lora, tuple(ends))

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

    def _load(self, name: str, path: str, base_tokenizer: Any) -> Served:
        from peft import PeftConfig

        arguments = self._source.arguments | {"revision": None, "subfolder": None}
        snapshot = locate(path, **arguments)
        with explained(path):
            for file in ("adapter_config.json", WEIGHTS):
                if not snapshot.has(file):
                    raise snapshot.obstacle or SelfSpecError(
                        f"{path} is not a LoRA: it has no {file}. Check the path."
                    )
            folder = fetch_fine_tune(snapshot)
            config = PeftConfig.from_pretrained(str(folder))
        key = f"served_{len(self.served)}"  # it becomes a module's name, so a user's name might not do
        if not (obstacle := _obstacle_to_switching(config)):
            checksums = Checksums(self.model.base)
            with explained(path), _fitted(folder, self.model.base) as fitted:
                self._attach(key, fitted, path)
            obstacle = REWRITES if checksums.have_changed() else None
        if obstacle:
            raise SelfSpecError(f"{path} {obstacle}, so it cannot share a base. Serve it with --model.")
        if (theirs := config.base_model_name_or_path) not in (None, self._base_name):
            logger.warning("%s was trained on %s, but runs on %s.", path, theirs, self._base_name)
        has_tokenizer = snapshot.matching("tokenizer*", "chat_template.*")
        tokenizer = load_tokenizer(path, **arguments) if has_tokenizer else base_tokenizer
        return self._served(name, tokenizer, key, _named_ends(path, arguments))

    def _attach(self, key: str, folder: str, path: str) -> None:
        from peft import PeftModelForCausalLM

        loading: dict[str, Any] = {"adapter_name": key, "torch_device": "cpu", "strict_adapter_check": "error"}
        try:
            if self._tuned is None:
                self._tuned = PeftModelForCausalLM.from_pretrained(self.model.base, folder, **loading)
                self._active = key
            else:
                self._tuned.load_adapter(folder, **loading)
        except (KeyError, OSError, RuntimeError, ValueError, SelfSpecError) as error:
            kind = NeedsStockWeights if UNCHANGEABLE in str(error) else SelfSpecError
            raise kind(
                f"The LoRA {path} cannot be added to {self._base_name} ({' '.join(str(error).split())[:250]}). "
                "If it has another base or adds tokens, serve it with --model."
            ) from error


def _obstacle_to_switching(config: Any) -> str | None:
    if config.peft_type != "LORA" or config.alora_invocation_tokens:
        return "is not a plain LoRA"
    return "repeats its base's layers" if config.layer_replication else None


def _listed(tokens: int | list[int] | None) -> list[int]:
    return [tokens] if isinstance(tokens, int) else list(tokens or ())


def _named_ends(fine_tune: str, arguments: dict[str, Any]) -> list[int]:
    """In its own generation config, which peft does not read."""
    if is_gguf(fine_tune) or not (snapshot := locate(fine_tune, **arguments)).has("generation_config.json"):
        return []
    with explained(fine_tune):
        return _listed(GenerationConfig.from_pretrained(snapshot.fetch("generation_config.json")).eos_token_id)


@contextmanager
def _fitted(folder: Path, base: Any) -> Iterator[str]:
    """The LoRA's folder, or a copy under the names of `base` if just one of the two knows the model as a wrapper."""
    from peft import PeftConfig

    tensors, start = load_file(folder / WEIGHTS), "base_model.model."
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
