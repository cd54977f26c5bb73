"""This is the one loader of peft's fine-tunes. It puts one onto its base with no tensor lost or rounded."""

import copy
import re
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor

from selfspec.backends.cpu.packing import is_packable
from selfspec.errors import SelfSpecError
from selfspec.hf.changes import Checksums
from selfspec.loading.checkpoints import TOKENIZER_FILES, is_wrapper, read_config, read_model, read_tokenizer
from selfspec.loading.fine_tunes import of_base, tokenizer_of
from selfspec.loading.hub import explained, locate, pick
from selfspec.utils.compat import mark_peft_adapter

OFFLOAD_ARGUMENTS = ("offload_folder", "max_memory")
WEIGHTS = ("adapter_model.safetensors", "adapter_model.bin")
START = "base_model.model."  # of every stored name
FACTOR = re.compile(r"\.lora_(embedding_)?[AB]\b")
WRAPPING = re.compile(r"\.(base_layer|token_adapter)(?=\.)")
# Where the language model lies in a text-only class, and in a wrapper that also takes images.
ALONE = "model."
WRAPPED = "model.language_model."


@dataclass(frozen=True)
class FineTune:
    """This is what a fine-tune's files hold."""

    name: str
    arguments: dict[str, Any]  # with which they were found
    config: Any  # peft's
    folder: Path
    tensors: dict[str, Tensor]
    is_changed: bool = False  # whether those differ from the folder's

    @classmethod
    def read(cls, name: str, config: Any, arguments: dict[str, Any]) -> "FineTune":
        """The tokenizer is fetched first, so that a cached fine-tune never lacks its own chat template."""
        from peft import load_peft_weights

        snapshot = locate(name, **arguments)
        weights = next(filter(snapshot.has, WEIGHTS), WEIGHTS[0])
        folder = snapshot.fetch(*snapshot.matching(*TOKENIZER_FILES, "generation_config.json"), weights)
        with explained(name):
            tensors = load_peft_weights(str(folder), "cpu")
        if not all(tensor.isfinite().all() for tensor in tensors.values() if tensor.ndim):  # a scalar may be a bound
            raise SelfSpecError(f"{name} holds weights that are not finite. Train or save it again.")
        return cls(name, arguments, config, folder, tensors)

    @property
    def is_of_a_wrapper(self) -> bool:
        return any(".language_model." in key for key in self.tensors)

    @property
    def whole_weights(self) -> dict[str, Tensor]:
        """Returns all but a LoRA's factors, by the names that the base would give them."""
        whole = {key: tensor for key, tensor in self.tensors.items() if not FACTOR.search(key)}
        return {WRAPPING.sub("", key.removeprefix(START)): tensor for key, tensor in whole.items()}

    def fitted_to(self, base: Any) -> "FineTune":
        """Returns a copy with each tensor once, and under the names of the class that `base` has."""
        tensors = _without_copies(self.tensors, base.config.get_text_config(decoder=True))
        fitted = replace(self, tensors=tensors, is_changed=True) if len(tensors) < len(self.tensors) else self
        is_wrapped = any(name.startswith(WRAPPED) for name, _ in base.named_modules())
        if is_wrapped and any(key.startswith(f"{START}{ALONE}layers.") for key in tensors):
            return _renamed(fitted, ALONE, WRAPPED)
        if not is_wrapped and any(key.startswith(START + WRAPPED) for key in tensors):
            return _renamed(fitted, WRAPPED, ALONE)
        return fitted


def read_with_base(name: str, config: Any, arguments: dict[str, Any]) -> tuple[FineTune, Any, bool]:
    """Returns a fine-tune and its base, still apart, and whether the two lie in one folder."""
    fine_tune = FineTune.read(name, config, arguments)
    base_name, base_arguments = of_base(config, arguments)
    # The base should have the class that was fine-tuned.
    is_text_only = is_wrapper(read_config(base_name, base_arguments)) and not fine_tune.is_of_a_wrapper
    is_beside_base = base_name == str(fine_tune.folder)
    if is_beside_base:  # where transformers would load the fine-tune too, if it found it
        base_arguments["adapter_kwargs"] = {"subfolder": "no adapter"}
    return fine_tune, read_model(base_name, base_arguments, is_text_only), is_beside_base


def load_fine_tune(name: str, config: Any, arguments: dict[str, Any], pack: bool, only_packed: bool = False) -> Any:
    """Loads a fine-tune with a base of its own. On a CPU its tokens are peft's in float32, unless a dtype is named.

    A caller who has use for it `only_packed` spares it the memory that float32 takes off the kernel.
    """
    fine_tune, base, is_beside_base = read_with_base(name, config, arguments)
    fine_tune = fine_tune.fitted_to(base)
    resize_for(base, fine_tune)

    narrow = base.dtype
    is_asked = (arguments.get("dtype") or arguments.get("torch_dtype") or "auto") != "auto"
    may_widen = is_narrow_on_cpu(base) and (pack or not is_asked)
    widened = would_round(base, fine_tune) if may_widen else []
    for weight in widened:
        weight.data = weight.data.float()
    checksums = Checksums(base)
    model = attach(base, fine_tune)
    model.rewrote_base = checksums.have_changed()

    is_packed_later = only_packed or (pack and is_packable(base))  # only the kernel can mix widths
    if may_widen and (pack or widened) and not is_packed_later:
        if not is_asked:  # anew, since a cast would keep the rounding of what the model computes as it is built
            del model, base, widened, checksums
            return load_fine_tune(name, config, arguments | {"dtype": torch.float32}, pack)
        for key, weight in base.named_parameters():
            if widened and ".lora_" not in key:
                weight.data = weight.data.to(narrow)
    return base if is_beside_base else model


def attach(base: Any, fine_tune: FineTune) -> Any:
    """Loads through peft itself. transformers' own way to load one drops DoRA's magnitudes, and added tokens."""
    from peft import PeftModelForCausalLM

    loading = pick(fine_tune.arguments, OFFLOAD_ARGUMENTS) | {"strict_adapter_check": "error", "torch_device": "cpu"}
    try:
        with explained(fine_tune.name), _folder_with_tensors(fine_tune) as folder:
            config = copy.deepcopy(fine_tune.config)  # which peft rewrites
            model = PeftModelForCausalLM.from_pretrained(base, folder, config=config, **loading)
    except torch.OutOfMemoryError:
        raise
    except (KeyError, RuntimeError) as error:
        is_short = isinstance(error, KeyError) or "missing adapter keys" in str(error)
        fault = "lacks weights, or does not fit" if is_short else "does not fit"
        remedy = "Download or save it again." if is_short else "Load it on the model that it was trained on."
        cause = " ".join(str(error).split())[:250]
        raise SelfSpecError(
            f"The fine-tune {fine_tune.name} {fault} its base, {base.name_or_path} ({cause}). {remedy}"
        ) from error
    mark_peft_adapter(base)
    return model.eval()


@contextmanager
def _folder_with_tensors(fine_tune: FineTune) -> Iterator[str]:
    """peft reads a folder. A copy holds what `fitted_to` has changed."""
    if not fine_tune.is_changed:
        yield str(fine_tune.folder)
        return
    with tempfile.TemporaryDirectory() as folder:
        tensors = {
            key: tensor.clone(memory_format=torch.contiguous_format) for key, tensor in fine_tune.tensors.items()
        }
        save_file(tensors, Path(folder, WEIGHTS[0]))
        yield folder


def _without_copies(tensors: dict[str, Tensor], config: Any) -> dict[str, Tensor]:
    """After a resize peft stores the ends under more names than it reads back."""

    def is_copy(key: str) -> bool:
        if key.endswith("lm_head.token_adapter.trainable_tokens_delta") and config.tie_word_embeddings:
            others = (other for other in tensors if other != key and other.endswith("trainable_tokens_delta"))
            return any(torch.equal(tensors[other], tensors[key]) for other in others)
        in_use = re.sub(r"\.(modules_to_save|original_module)(?=\.)", "", key)
        return in_use != key and in_use in tensors

    return {key: tensor for key, tensor in tensors.items() if not is_copy(key)}


def _renamed(fine_tune: FineTune, theirs: str, ours: str) -> FineTune:
    """Renames its tensors for a base that is a wrapper where the fine-tune's was not, or the other way round."""
    # Text never passes through the parts that take images.
    kept = (key for key in fine_tune.tensors if key.startswith(START + theirs) or not key.startswith(START + ALONE))
    tensors = {key.replace(START + theirs, START + ours): fine_tune.tensors[key] for key in kept}
    config = copy.deepcopy(fine_tune.config)
    # By their whole names, since a short one such as q_proj may match in those parts too.
    targets = {key.removeprefix(START).partition(".lora_")[0] for key in tensors if ".lora_" in key}
    if targets and not config.target_parameters:
        config.target_modules = targets
        config.layers_to_transform = None
        config.layers_pattern = None
    for name, setting in vars(fine_tune.config).items():
        if setting and name in ("rank_pattern", "alpha_pattern"):
            setattr(config, name, {key.replace(theirs, ours, 1): value for key, value in setting.items()})
        if setting and name in ("modules_to_save", "target_parameters"):
            setattr(config, name, [key.replace(theirs, ours, 1) for key in setting])
    return replace(fine_tune, config=config, tensors=tensors, is_changed=True)


def resize_for(base: Any, fine_tune: FineTune) -> None:
    size = vocabulary_size(base, fine_tune)
    if size != base.config.get_text_config(decoder=True).vocab_size:
        is_stored = all(f"{end}.weight" in fine_tune.whole_weights for end in names_of_ends(base))
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(0)  # so that rows which it does not store are the same at each load
            base.resize_token_embeddings(size, mean_resizing=not is_stored)


def vocabulary_size(base: Any, fine_tune: FineTune) -> int:
    """Its tensors tell, since an embedding is often padded. If none does, its tokenizer's new tokens must fit."""
    embedding, lm_head = (name.rpartition(".")[2] for name in names_of_ends(base))
    axes = {f"{embedding}.weight": 0, f"{lm_head}.weight": 0}
    axes |= {f"{embedding}.lora_embedding_A": 1, f"{lm_head}.lora_B.weight": 0}
    for key, tensor in fine_tune.tensors.items():
        for ending, axis in axes.items():
            if WRAPPING.sub("", key).endswith(f".{ending}"):
                return tensor.shape[axis]
    size = base.config.get_text_config(decoder=True).vocab_size
    if not locate(fine_tune.name, **fine_tune.arguments).has("tokenizer_config.json"):
        return size
    tokens = len(tokenizer_of(fine_tune.name, fine_tune.config, fine_tune.arguments))
    with suppress(SelfSpecError):  # only the fine-tune may have a tokenizer
        # Gemma 3's own outgrows its embedding.
        if tokens > size and tokens == len(read_tokenizer(*of_base(fine_tune.config, fine_tune.arguments))):
            return size
    return max(size, tokens)


def names_of_ends(base: Any) -> list[str]:
    """Returns the names of the embedding and the LM head."""
    names = {module: name for name, module in base.named_modules()}
    return [names[base.get_input_embeddings()], names[base.get_output_embeddings()]]


def is_narrow_on_cpu(base: Any) -> bool:
    is_dense = not getattr(base, "is_quantized", False)
    return is_dense and base.dtype.itemsize < 4 and all(weight.is_cpu for weight in base.parameters())


def rewrites_base(config: Any) -> bool:
    """PiSSA and its like take their first values out of the base's weights."""
    if config.peft_type != "LORA":
        return False
    return config.init_lora_weights not in (True, False, "gaussian", "eva", "orthogonal") or bool(config.kasa_config)


def would_round(base: Any, fine_tune: FineTune) -> list[Tensor]:
    """Lists the 16-bit weights in whose dtype peft would load or compute. Only a plain LoRA's factors escape that."""
    weights = dict(base.named_parameters(remove_duplicate=False))
    narrow = [weight for weight in weights.values() if weight.dtype.itemsize < 4]
    stored = fine_tune.whole_weights
    # What the base has no place for, such as DoRA's magnitudes, is computed with its weights.
    if fine_tune.config.peft_type != "LORA" or rewrites_base(fine_tune.config) or stored.keys() - weights.keys():
        return narrow
    replaced = (weights[key] for key, tensor in stored.items() if weights[key].dtype != tensor.dtype)
    return [weight for weight in replaced if weight.dtype.itemsize < 4]
