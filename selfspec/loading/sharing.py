"""Several fine-tunes over one set of weights. Each is a model of its own, and holds only what it changes."""

import copy
from typing import Any

import torch
from accelerate.hooks import ModelHook
from torch import nn
from transformers import GenerationConfig, PreTrainedConfig

from selfspec.backends.cpu.packing import Packed, is_packable, is_packed, pack_model, packed_matrices, packing_obstacle
from selfspec.backends.cpu.read_only import UNCHANGEABLE
from selfspec.backends.cpu.rounding import GetTokenizer
from selfspec.errors import SelfSpecError
from selfspec.hf.changes import Checksums
from selfspec.hf.packed import Matrix
from selfspec.loading.attaching import (
    FineTune,
    attach,
    is_narrow_on_cpu,
    names_of_ends,
    read_with_base,
    resize_for,
    rewrites_base,
    vocabulary_size,
    would_round,
)
from selfspec.loading.fine_tunes import needs_peft
from selfspec.utils.compat import mark_peft_adapter

REWRITES = "changes its base's weights"


class NeedsStockWeights(SelfSpecError):
    """A fine-tune computes with its base's weights, which are packed or would round it."""

    def __init__(self, name: str) -> None:
        super().__init__(f"{name} needs the base's own weights, in float32. Restart the server to load it.")


def attach_beside(base: Any, fine_tune: FineTune, keeps_dtype: bool) -> Any:
    """Returns a PeftModel like that of `load_base`, over the weights of `base`, which stays as it is.

    `keeps_dtype` says that the user chose 16 bits, and does not expect the tokens of float32.
    """
    if rewrites_base(fine_tune.config):
        raise _cannot_share(fine_tune.name)
    fine_tune = fine_tune.fitted_to(base)
    if _needs_stock_weights(base, fine_tune, keeps_dtype):
        raise NeedsStockWeights(fine_tune.name)
    checksums = Checksums(base)
    twin = sharing_copy(base)
    changed = _changed_modules(twin, fine_tune)
    packs_again = any(map(is_packed, changed))
    _unshare(twin, changed)
    resize_for(twin, fine_tune)
    try:
        tuned = attach(twin, fine_tune)
    except SelfSpecError as error:
        if UNCHANGEABLE not in f"{error} {error.__cause__}":
            raise
        raise NeedsStockWeights(fine_tune.name) from error
    if checksums.have_changed():
        raise _cannot_share(fine_tune.name)
    if is_packed(base) and packing_obstacle(twin):
        raise NeedsStockWeights(fine_tune.name)
    if packs_again:
        _pack_again(twin, _bits(base))
    return tuned


def load_on_4_bits(name: str, config: Any, arguments: dict[str, Any], get_tokenizer: GetTokenizer | None) -> Any:
    """Rounds the base first, since calibration must not see what a LoRA changes: it gets these weights in a server.

    Returns None for a fine-tune that cannot share a rounded base.
    """
    if not _is_plain_lora(config) or rewrites_base(config):
        return None
    fine_tune, base, is_beside_base = read_with_base(name, config, arguments)
    if not is_packable(base):
        return None
    pack_model(base, 4, get_tokenizer)
    try:
        tuned = attach_beside(base, fine_tune, keeps_dtype=False)
    except SelfSpecError:  # the usual way of loading copes with it, or says why not
        return None
    tuned.rewrote_base = False
    return tuned.get_base_model() if is_beside_base else tuned


def may_write_to(base: Any, fine_tune: FineTune) -> bool:
    """Says whether it might change shared weights, which `attach_beside` finds only afterwards."""
    modules = dict(base.named_modules())
    return fine_tune.config.peft_type != "LORA" or not _stored_modules(fine_tune.fitted_to(base)) <= modules.keys()


def base_of(tuned: Any) -> Any:
    """Returns the model beneath a PeftModel, which stays as it is."""
    base = sharing_copy(tuned).unload()
    mark_peft_adapter(base, False)
    return base


def obstacle_to_base(tuned: Any, vocabulary: int) -> str | None:
    """Returns why `base_of` would not give the base. `vocabulary` is the size that the base's own config names."""
    if tuned.config.get_text_config(decoder=True).vocab_size != vocabulary:
        return "resizes its base's vocabulary"
    if getattr(tuned.active_peft_config, "layer_replication", None):
        return "repeats its base's layers"
    if method := needs_peft(tuned):
        return f"is {method}"
    return REWRITES if tuned.rewrote_base else None


def sharing_copy(model: Any) -> Any:
    """Returns new modules and a new config over the same tensors."""
    shared: list[Any] = [*model.buffers(), *packed_matrices(model)]
    for module in model.modules():
        shared += [value for value in vars(module).values() if _is_data(value)]
        hook = vars(module).get("_hf_hook")  # accelerate's, which holds the weights that are offloaded
        shared += [getattr(part, "weights_map", None) for part in getattr(hook, "hooks", [hook])]
    memo = {id(value): value for value in shared if value is not None}
    for weight in model.parameters():
        # A plain one gets a new holder, whose `data` can be replaced. A quantiser's class holds more than its data.
        is_plain = type(weight) is nn.Parameter
        memo[id(weight)] = nn.Parameter(weight.data, requires_grad=False) if is_plain else weight
    return copy.deepcopy(model, memo)


def _is_data(value: Any) -> bool:
    """Quantisers keep weights and scales in objects of their own, so only a model's structure is copied."""
    is_structure = isinstance(value, dict | list | set | tuple | PreTrainedConfig | GenerationConfig | ModelHook)
    return isinstance(value, Matrix) or not (is_structure or callable(value))


def _cannot_share(name: str) -> SelfSpecError:
    return SelfSpecError(f"{name} {REWRITES}, so it cannot share a base. Serve it with --model.")


def _is_plain_lora(config: Any) -> bool:
    return config.peft_type == "LORA" and not (config.use_dora or config.target_parameters)


def _needs_stock_weights(base: Any, fine_tune: FineTune, keeps_dtype: bool) -> bool:
    """Answers as far as can be told before peft has tried."""
    if is_packed(base):
        return not _is_plain_lora(fine_tune.config)
    return is_narrow_on_cpu(base) and not keeps_dtype and bool(would_round(base, fine_tune))


def _stored_modules(fine_tune: FineTune) -> set[str]:
    """Names the modules of which it stores a weight or a bias."""
    return {key.rpartition(".")[0] for key in fine_tune.whole_weights if ".lora_" not in key}


def _changed_modules(base: Any, fine_tune: FineTune) -> list[nn.Module]:
    """Ends that are resized or tied come as a pair."""
    modules = dict(base.named_modules())
    names = _stored_modules(fine_tune)
    ends = names_of_ends(base)
    config = base.config.get_text_config(decoder=True)
    if vocabulary_size(base, fine_tune) != config.vocab_size or (config.tie_word_embeddings and names & set(ends)):
        names.update(ends)
    return [modules[name] for name in sorted(names) if name in modules]


def _unshare(model: Any, modules: list[nn.Module]) -> None:
    """Makes them stock modules, with weights that may be written to."""
    if not modules:
        return
    with torch.device("meta"):
        stock = type(model)(copy.deepcopy(model.config))
    names = {module: name for name, module in model.named_modules()}
    weights: dict[Matrix, nn.Parameter] = {}  # tied ends share theirs
    for module in modules:
        if isinstance(module, Packed):
            _unpack(module, type(stock.get_submodule(names[module])), weights)
            continue
        for name, weight in list(module.named_parameters(recurse=False)):
            weight = getattr(module, name)  # which unpacks experts
            if type(weight) is not nn.Parameter:
                raise SelfSpecError(
                    f"The fine-tune replaces {names[module]}, which is quantised. Serve it with --model."
                )
            weight.data = weight.data.clone()
        for name, buffer in list(module.named_buffers(recurse=False)):
            setattr(module, name, buffer.clone())


def _unpack(module: Any, kind: type[nn.Module], weights: dict[Matrix, nn.Parameter]) -> None:
    matrix = module.matrix
    bias = module.bias
    if matrix not in weights:
        weights[matrix] = nn.Parameter(module.unpacked(), requires_grad=False)
    module.__class__ = kind
    del module.matrix
    module.weight = weights[matrix]
    if not isinstance(module, nn.Embedding):
        module.register_parameter("bias", None if bias is None else nn.Parameter(bias.clone(), requires_grad=False))


def _bits(model: Any) -> int | None:
    """Returns what `quantize` was. A few matrices keep more bits than that."""
    return min((matrix.quantized_bits for matrix in packed_matrices(model) if matrix.quantized_bits), default=None)


def _pack_again(model: Any, bits: int | None) -> None:
    for module in model.modules():
        if "original_module" in module._modules:  # of `modules_to_save`, which this model never switches off
            module.original_module = nn.Identity()
    for weight in model.parameters():
        weight.data = weight.data.clone()  # packing hands the old weights' memory back
    pack_model(model, bits)
