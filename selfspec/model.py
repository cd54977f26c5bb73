"""SelfSpecModel, the one public class."""

import functools
import inspect
import logging
import os
import warnings
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal

import torch
from torch import nn
from transformers import GenerationMixin, PreTrainedModel

from selfspec.adapter.bases import find_base
from selfspec.adapter.config import check_architecture, same_weights, take_fingerprint
from selfspec.adapter.files import Adapter, save_adapter
from selfspec.adapter.hub import check_is_no_head, find_adapter, find_carried, open_head, push_adapter
from selfspec.adapter.published import PublishedHead, known_head
from selfspec.backends.cpu.packing import is_packed
from selfspec.decoding.backend import Options
from selfspec.errors import SelfSpecError
from selfspec.hf.sizes import count_packed, packed_bytes
from selfspec.loading.base import asks_for_bfloat16, load_base, load_config, load_tokenizer
from selfspec.loading.checkpoints import BASE_ARGUMENTS, SHARED_ARGUMENTS
from selfspec.loading.ends import named_ends
from selfspec.loading.false_alarms import drop_false_alarms
from selfspec.loading.fine_tunes import is_fine_tune, unwrap
from selfspec.loading.gguf import is_gguf
from selfspec.loading.hub import HUB_ARGUMENTS, Snapshot, asking_once, pick
from selfspec.runtime.call import GenerateCall
from selfspec.runtime.methods import choose
from selfspec.runtime.runtime import Runtime
from selfspec.utils.quoting import shell

logger = logging.getLogger(__name__)

Location = str | os.PathLike[str]
POSITIONAL = list(inspect.signature(GenerationMixin.generate).parameters)[1:-1]


@dataclass(frozen=True)
class Origin:
    """Says where the base was loaded from, and how."""

    name: str
    arguments: dict[str, Any] = field(repr=False)  # that its tokenizer needs too
    prefill_in_16_bits: bool = False
    low_bit_draft: bool | None = None
    snapshots: dict[Any, Snapshot] = field(default_factory=dict, repr=False)  # the commits that were loaded

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy or a pickle never holds the token."""
        arguments = {key: value for key, value in self.arguments.items() if key != "token"}
        return Origin, (self.name, arguments, self.prefill_in_16_bits, self.low_bit_draft)


class SelfSpecModel(nn.Module):
    """Wraps a causal language model so that `generate` speculates. Every other attribute is the base model's."""

    def __init__(
        self,
        base: Any,
        adapter: Adapter | PublishedHead | Literal[False] | None = None,
        compile: bool | None = None,
        source: Origin | None = None,
        remember: bool | None = None,
    ) -> None:
        """Use `from_pretrained` or `from_model`."""
        super().__init__()
        drop_false_alarms()
        base, tuned = unwrap(base)
        if not isinstance(base, PreTrainedModel):
            raise SelfSpecError(
                f"from_model needs a transformers model, not {type(base).__name__}. See from_pretrained."
            )
        self.base = base
        self.training = base.training
        if compile and is_packed(base):
            raise SelfSpecError("This model's weights are packed for the CPU kernel. Load it anew with compile=True.")
        if isinstance(adapter, Adapter):
            check_architecture(adapter.config.base, base.config)
        self._source = source or Origin(base.name_or_path, {})
        self._published = adapter if isinstance(adapter, PublishedHead) else None
        self._tokenizer = None
        options = Options(compile, self._source.prefill_in_16_bits, self._source.low_bit_draft)
        options = replace(options, get_tokenizer=lambda: self.tokenizer)
        if source is None:  # the weights are the caller's to change, so a prefix cache must be asked for
            remember = bool(remember)
        place = self._source.arguments
        self._runtime = Runtime.open(base, adapter, options, tuned, remember, place)
        if adapter is not False:
            self._report_head(is_given=adapter is not None, is_loaded=source is not None)

    def _report_head(self, is_given: bool, is_loaded: bool) -> None:
        """Speaks up unless the head was trained for these very weights."""
        adapter = self._runtime.adapter
        has_peft = hasattr(self.base, "peft_config")
        name = "YOUR_FINE_TUNE" if has_peft and not is_loaded else self._source.name or "NAME"
        train = f"selfspec train --model {shell(name)}"
        if copy := self._source.arguments.get("base"):
            train += f" --base {shell(copy)}"
        if self._runtime.heads is None:
            how = "in 4 bits and by n-gram lookup" if self._runtime.backend.low_bit else "by n-gram lookup alone"
            published = known_head(self.base.name_or_path)
            offer = f"To use a published one: --adapter {published}. " if published else ""
            logger.warning("This model has no exit head, so it drafts %s. %sTo train one: %s", how, offer, train)
        if adapter is None:
            return
        theirs = adapter.config.base
        is_same = same_weights(theirs.fingerprint, take_fingerprint(self._runtime.backend.parts))
        if is_given and not is_same and theirs.is_fine_tune and not has_peft:
            fine_tune = theirs.fine_tune.name if theirs.fine_tune else theirs.name or "with no name"
            warnings.warn(
                f"The adapter was trained for the fine-tune {fine_tune}, which {name} does not hold. "
                "For the fine-tune's text, load that as the model.",
                stacklevel=4,
            )
        elif is_given and not is_same:
            revision = f", at revision {theirs.commit}" if theirs.commit else ""
            warnings.warn(
                f"The adapter was trained on other weights ({theirs.name or 'an unnamed model'}{revision}). The "
                "output stays right, but drafts may be worse; `selfspec train --init` adapts it to this model.",
                stacklevel=4,
            )
        elif not is_given and (has_peft or not is_same):
            logger.warning(
                "This fine-tune drafts with the bundled head of %s, and its output is its own. "
                "For better drafts: %s --init %s",
                *(theirs.name, train, theirs.name),
            )

    @classmethod
    @asking_once()
    def from_pretrained(
        cls,
        name: Location,
        adapter: Location | Literal[False] | None = None,
        compile: bool | None = None,
        *,
        base: Location | None = None,
        adapter_revision: str | None = None,
        base_revision: str | None = None,
        pack: bool = True,
        quantize: str | None = None,
        low_bit_draft: bool | None = None,
        remember: bool | None = None,
        **kwargs: Any,
    ) -> "SelfSpecModel":
        """Loads a folder or Hub id: a model, a peft fine-tune, or an adapter, whose config names its base.

        `revision` belongs to `name`. `base=` puts a fine-tune or an adapter on another copy of its base.
        `adapter=` may also name a published EAGLE-3, DFlash or DSpark head, or Gemma 4's assistant.
        `adapter=False` loads the model with no head, not even a bundled one or its own.

        `pack=False` keeps a CPU model's stock modules and dtype, at the price of the fast kernel. `quantize` is "8bit"
        or "4bit". `low_bit_draft` says whether a 4-bit copy of the weights drafts; by default it does where it costs
        next to no memory.

        By default a call reuses only a whole earlier call that it continues. `remember=True` reuses any earlier prompt
        or answer, which is for callers who may see each other's texts. `remember=False` keeps nothing.

        Other keywords go to transformers. The kernel computes in float32, except that `dtype=torch.bfloat16` lets it
        prefill prompts faster, in 16 bits.
        """
        name = os.fspath(name)
        hub = pick(kwargs, HUB_ARGUMENTS)
        base = None if base is None else os.fspath(base)
        is_model = kwargs.get("subfolder") or is_gguf(name)
        named = None if is_model else find_adapter(name, kwargs.get("revision"), **hub)
        loaded: Adapter | PublishedHead | None = named
        if named:
            if adapter not in (None, False) or adapter_revision is not None:
                raise SelfSpecError(f"{name} is an adapter itself, so leave out adapter= and adapter_revision=.")
            name, place = find_base(named, name, base, base_revision, **hub)
            kwargs |= {"revision": None} | place
        else:
            kwargs |= pick({"base": base, "base_revision": base_revision}, BASE_ARGUMENTS)
            loaded = _open(adapter, adapter_revision, **hub) or None
        if kwargs.get("revision") is None:
            kwargs.pop("revision", None)
        file = kwargs.pop("gguf_file", None)
        if file and not is_gguf(name):
            name = Path(name, kwargs.pop("subfolder", None) or "", file).as_posix()

        if not is_gguf(name):
            check_is_no_head(name, **kwargs)
        config = load_config(name, **kwargs)
        if adapter is False:
            loaded = None
        elif not loaded and not is_gguf(name):
            loaded = find_carried(name, **kwargs)
        if isinstance(loaded, Adapter) and not is_fine_tune(name, **kwargs):
            check_architecture(loaded.config.base, config)
        with asking_once() as snapshots:
            source = Origin(name, pick(kwargs, SHARED_ARGUMENTS), asks_for_bfloat16(kwargs), low_bit_draft, snapshots)
        model = load_base(name, pack=pack and not compile, quantize=quantize, low_bit_draft=low_bit_draft, **kwargs)
        return cls(model, False if adapter is False else loaded, compile, source, remember)

    @classmethod
    def from_model(
        cls,
        base: Any,
        adapter: Location | Literal[False] | None = None,
        compile: bool | None = None,
        *,
        remember: bool | None = None,
    ) -> "SelfSpecModel":
        """Wraps a loaded model, which stays as it was.

        Its weights are yours to change, so by default it keeps nothing of one call for the next. `remember=True`
        reuses any earlier prompt or answer.
        """
        return cls(base, _open(adapter), compile, remember=remember)

    def generate(
        self,
        *args: Any,
        speculation: str = "auto",
        draft_length: int | None = None,
        draft_width: int | None = None,
        draft_size: int | None = None,
        **kwargs: Any,
    ) -> Any:
        """Has the arguments and results of transformers' `generate`. A result that is a dict also has `.stats`."""
        choice = choose(speculation, draft_length, draft_width, draft_size)
        return GenerateCall(self._runtime).generate(choice, **dict(zip(POSITIONAL, args, strict=False)), **kwargs)

    def custom_generate(
        self,
        model: PreTrainedModel,
        input_ids: torch.Tensor,
        speculation: str = "auto",
        draft_length: int | None = None,
        draft_width: int | None = None,
        draft_size: int | None = None,
        **prepared: Any,
    ) -> Any:
        """Serves `base.generate(..., custom_generate=model.custom_generate)`."""
        if model is not self.base:
            raise SelfSpecError("custom_generate was given to another model than the one that it wraps.")
        choice = functools.partial(choose, speculation, draft_length, draft_width, draft_size)
        return GenerateCall(self._runtime).continue_prepared(choice, input_ids, prepared)

    def forget(self) -> None:
        """Drops the prompts and answers that earlier calls left in memory."""
        self._runtime.forget()

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return (self._runtime.tuned or self.base)(*args, **kwargs)

    def tie_weights(self, *args: Any, **kwargs: Any) -> None:
        """Packed ends are tied for good. Tying a fine-tune's would undo what it has changed in one of them."""
        if not (is_packed(self.base) or hasattr(self.base, "peft_config")):
            self.base.tie_weights(*args, **kwargs)

    def num_parameters(self, only_trainable: bool = False, exclude_embeddings: bool = False) -> int:
        """Packed weights count too, as frozen ones."""
        packed = 0 if only_trainable else count_packed(self.base, exclude_embeddings)
        return self.base.num_parameters(only_trainable, exclude_embeddings) + packed

    def get_memory_footprint(self, return_buffers: bool = True) -> int:
        """Returns the bytes, without a 4-bit copy for drafting."""
        return self.base.get_memory_footprint(return_buffers) + packed_bytes(self.base)

    @property
    def tokenizer(self) -> Any:
        """The base model's tokenizer is loaded when it is first asked for. It pads on the left."""
        if self._tokenizer is None:
            with asking_once(self._source.snapshots):
                self._tokenizer = load_tokenizer(self._source.name, **self._source.arguments)
        return self._tokenizer

    def save_pretrained(self, folder: Location) -> None:
        """Saves the adapter, never the base."""
        save_adapter(self._adapter(), Path(folder))

    def push_to_hub(
        self,
        repo_id: str,
        *,
        private: bool | None = None,
        token: str | None = None,
        revision: str | None = None,
        commit_message: str | None = None,
    ) -> str:
        """Uploads the adapter with a model card, and returns the commit's address."""
        adapter = self._adapter()
        return push_adapter(
            adapter, repo_id, private=private, token=token, revision=revision, commit_message=commit_message
        )

    def _adapter(self) -> Adapter:
        if self._published:
            raise SelfSpecError(f"This model's head is published already. Share its name: {self._published.name}.")
        if self._runtime.adapter is None:
            raise SelfSpecError("This model has no adapter to save. Make one with `selfspec train`.")
        return self._runtime.adapter

    def __getstate__(self) -> dict[str, Any]:
        """Serves `copy` and `pickle`. The runtime holds locks and addresses, so a copy builds its own, empty."""
        runtime = self._runtime
        base = runtime.tuned or self.base
        adapter = runtime.adapter or self._published or (None if runtime.heads else False)
        return {"arguments": (base, adapter, runtime.options.compile, self._source, runtime.remember)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        SelfSpecModel.__init__(self, *state["arguments"])

    def _apply(self, fn: Any, recurse: bool = True) -> "SelfSpecModel":
        """Serves `to`, `cuda`, `half` and their like. The backend was fitted to one dtype and device."""
        now = torch.empty(0, dtype=self.base.dtype, device=self._runtime.backend.parts.device)
        wanted = fn(now)
        if wanted.dtype != now.dtype or wanted.device != now.device:
            raise SelfSpecError(
                f"A SelfSpecModel cannot be moved or cast. Load it with device_map={str(wanted.device)!r} "
                f"and dtype={wanted.dtype}, or move the base before from_model."
            )
        return self

    def __getattr__(self, name: str) -> Any:
        try:
            return super().__getattr__(name)
        except AttributeError:
            if name == "base" or name.startswith("__"):
                raise
            return getattr(self.base, name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "generation_config":  # the base's is the one that `generate` reads
            self.base.generation_config = value
        else:
            super().__setattr__(name, value)


def _open(
    adapter: Location | bool | None, revision: str | None = None, **hub: Any
) -> Adapter | PublishedHead | Literal[False] | None:
    if adapter is True:
        raise SelfSpecError("True names no adapter. Give a folder or a Hub id, or False for no head, or leave it out.")
    if adapter is not None and adapter is not False:
        return open_head(os.fspath(adapter), revision, **hub)
    if revision is not None:
        raise SelfSpecError("adapter_revision= needs adapter=.")
    return adapter


def runtime_of(model: SelfSpecModel) -> Runtime:
    """Serves selfspec's own commands. As an attribute it would be public, and might hide one of the base's."""
    return model._runtime


def source_of(model: SelfSpecModel) -> Origin:
    return model._source


def ends_of(model: SelfSpecModel) -> tuple[int, ...]:
    """Returns every token that its files name as an end. Its own `generate` stops only where transformers' does."""
    source = model._source
    name = source.name if model._runtime.tuned else None
    with asking_once(source.snapshots):
        return named_ends(model.base, model.tokenizer, name, **source.arguments)
