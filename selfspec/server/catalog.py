"""The names that a request's `model` can give: one set of weights, under one LoRA or none."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from selfspec.compat import has_file
from selfspec.errors import SelfSpecError
from selfspec.loading import FILE_ARGUMENTS, explained, load_config, load_tokenizer, pick
from selfspec.model import SelfSpecModel, runtime_of, source_of
from selfspec.server.errors import ApiError

logger = logging.getLogger(__name__)

# These take the LoRA's first values out of the base's weights, again at each load.
REWRITING = ("pissa", "olora", "corda", "loftq", "lora_ga")


@dataclass(frozen=True, eq=False)
class Served:
    name: str
    tokenizer: Any  # a fine-tune may bring its own chat template
    lora: str | None  # its name in peft


class Catalog:
    def __init__(self, model: SelfSpecModel, name: str, loras: Mapping[str, str]) -> None:
        """`loras` has a folder or a Hub id for each further name."""
        self.model, self._tuned, self._source = model, runtime_of(model).tuned, source_of(model)
        self._active = self._tuned.active_adapter if self._tuned else None
        self.served = {name: Served(name, model.tokenizer, self._active)}
        if obstacle := self._obstacle_to_base():
            if loras:
                raise SelfSpecError(f"{name} {obstacle}, so no other LoRA can share its base. Leave out --lora.")
            logger.warning("%s %s, so its base is not served beside it.", name, obstacle)
            return
        base = self._base()
        self.served.setdefault(base.name, base)
        for lora, path in loras.items():
            if lora in self.served:
                raise SelfSpecError(f"Two models are named {lora}. Give --lora another name.")
            self.served[lora] = self._load(lora, path, base)

    def find(self, name: str | None) -> Served:
        """With no name, the model that the server was started with."""
        for served in self.served.values():
            if name is None or name.rstrip("/") == served.name.rstrip("/"):
                return served
        message = f"No model is named {name!r:.200}. Choose from: {', '.join(self.served)}."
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

    def _obstacle_to_base(self) -> str | None:
        if self._tuned is None:
            return "holds both weights and an adapter" if hasattr(self.model.base, "peft_config") else None
        base = load_config(self._source.name, **self._source.arguments).get_text_config()
        if base.vocab_size != self.model.config.get_text_config().vocab_size:
            return "adds tokens"
        return _obstacle_to_switching(self._tuned.active_peft_config)

    def _base(self) -> Served:
        if self._tuned is None:
            return Served(self._source.name, self.model.tokenizer, None)
        config = self._tuned.active_peft_config
        place = self._source.arguments | {"revision": config.revision, "subfolder": None}
        name = config.base_model_name_or_path
        try:
            return Served(name, load_tokenizer(name, **place), None)
        except SelfSpecError:  # only the fine-tune has one
            return Served(name, self.model.tokenizer, None)

    def _load(self, name: str, path: str, base: Served) -> Served:
        from peft import PeftConfig, PeftModelForCausalLM

        key = f"served_{len(self.served)}"  # it becomes a module's name, so a user's name might not do
        arguments = self._source.arguments | {"revision": None, "subfolder": None}
        place = pick(arguments, FILE_ARGUMENTS)
        with explained(path):
            for file in ("adapter_config.json", "adapter_model.safetensors"):
                if not has_file(path, file, **place):
                    raise SelfSpecError(f"{path} is not a LoRA: it has no {file}. Check the path.")
            config = PeftConfig.from_pretrained(path, **place)
            has_tokenizer = has_file(path, "tokenizer_config.json", **place)
        if obstacle := _obstacle_to_switching(config):
            raise SelfSpecError(f"{path} {obstacle}, so it cannot share a base. Serve it with --model.")
        loading = {"adapter_name": key, "torch_device": "cpu", "strict_adapter_check": "error", **place}
        try:
            if self._tuned is None:
                self._tuned, self._active = PeftModelForCausalLM.from_pretrained(self.model.base, path, **loading), key
            else:
                self._tuned.load_adapter(path, **loading)
        except (OSError, RuntimeError, ValueError) as error:
            raise SelfSpecError(
                f"The LoRA {path} cannot be added to {base.name} ({' '.join(str(error).split())[:250]}). "
                "If it has another base, adds tokens or replaces whole layers, serve it with --model."
            ) from error
        if config.base_model_name_or_path not in (None, base.name):
            logger.warning("%s was trained on %s, but runs on %s.", path, config.base_model_name_or_path, base.name)
        return Served(name, load_tokenizer(path, **arguments) if has_tokenizer else base.tokenizer, key)


def _obstacle_to_switching(config: Any) -> str | None:
    if config.peft_type != "LORA" or config.alora_invocation_tokens:
        return "is not a plain LoRA"
    if config.bias != "none" or config.layer_replication or str(config.init_lora_weights).startswith(REWRITING):
        return "changes its base's weights"
    return None
