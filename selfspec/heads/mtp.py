"""Some checkpoints hold a multi-token prediction (MTP) head, which transformers leaves out when it loads.

y = norm(layer(fuse([norm(embedding of a token) ; norm(normed last-layer state of the one before)])))

`y` goes into the model's LM head, and stands in for the normed last-layer state where a token is not verified yet.
A fine-tune leaves the head guessing for its base, so training distils the fine-tune into it with LoRA.
"""

import copy
import json
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import ClassVar, Literal

import torch
from accelerate.utils import align_module_device
from safetensors import safe_open
from safetensors.torch import save_file
from torch import Tensor, nn
from transformers import PreTrainedConfig
from transformers.utils import SAFE_WEIGHTS_INDEX_NAME, SAFE_WEIGHTS_NAME

from selfspec.backends.cpu.packing import is_packed
from selfspec.errors import SelfSpecError
from selfspec.heads.base import ExportSource, HeadSpec, Tensors
from selfspec.heads.engines import llama_cpp_command, sglang_command, vllm_command
from selfspec.heads.learning.batches import Batch, UnrolledLayer, shift
from selfspec.heads.learning.optimizer import Learned
from selfspec.heads.passes import HeadPass
from selfspec.heads.pretrained import PretrainedHead
from selfspec.hf.parts import ModelParts
from selfspec.hf.weights import copy_norm, head_like, plain_linear
from selfspec.utils.files import Mismatch, Record, json_bytes, reading_back
from selfspec.utils.quoting import shell

# How a stored tensor's name starts, and what that stands for. The first that fits counts.
QWEN_NAMES = {
    "mtp.fc.": "fuse.",
    "mtp.pre_fc_norm_embedding.": "embedding_norm.",
    "mtp.pre_fc_norm_hidden.": "state_norm.",
    "mtp.norm.": "norm.",
    "mtp.layers.0.": "layers.0.",
}
DEEPSEEK_NAMES = {  # under the number of the layer after the model's last; GLM uses them too
    "eh_proj.": "fuse.",
    "enorm.": "embedding_norm.",
    "hnorm.": "state_norm.",
    "shared_head.norm.": "norm.",
    "shared_head.": "",
    "embed_tokens.": "",
    "": "layers.0.",
}
COPIES = ("embed_tokens.weight", "shared_head.head.weight")  # of the model's, which some of those heads hold again
QWEN_FAMILIES = ("qwen3_5", "qwen3_next")
# A config counts a head's layers in one of these fields.
QWEN_COUNT = "mtp_num_hidden_layers"
DEEPSEEK_COUNT = "num_nextn_predict_layers"
# Assumed, not measured: llama.cpp's tests expect 2.78 tokens a round from three drafts of Qwen3.5-4B's head.
RATES = [0.75, 0.1, 0.04, 0.02]

SHARD = "model-mtp.safetensors"
DROPPED_BY_LLAMA_CPP = ("deepseek_v3",)  # read from the source of f5e6915c2


class MtpDesign(Record):
    """An export needs this besides the head's tensors, to have the layout of the model that it came with."""

    copies: list[Literal["embed_tokens.weight", "shared_head.head.weight"]]


class MtpModule(nn.Module):
    def __init__(self, parts: ModelParts, tensors: Tensors) -> None:
        super().__init__()
        like = head_like(parts)
        width = parts.config.hidden_size
        tensors = {_our_name(key, parts.depth): tensor for key, tensor in tensors.items()}

        def take(name: str, *shape: int) -> Tensor:
            tensor = tensors.pop(f"{name}.weight", None)
            if tensor is None or tensor.shape != shape:
                raise SelfSpecError(f"The MTP head's {name} is missing, or has another shape than {shape}.")
            return tensor.to(like, copy=True)

        def norm(name: str) -> nn.Module:
            module = copy_norm(parts)
            module.weight = nn.Parameter(take(name, width), requires_grad=False)
            return module

        self.fuse = plain_linear(take("fuse", width, 2 * width))
        self.embedding_norm = norm("embedding_norm")
        self.state_norm = norm("state_norm")
        self.norm = norm("norm")
        self.layer = _load_layer(parts, tensors).to(like.device)

    def forward(self, embeddings: Tensor, before: Tensor, run_layer: Callable[[Tensor], Tensor]) -> Tensor:
        joined = torch.cat([self.embedding_norm(embeddings), self.state_norm(before)], -1)
        return self.norm(run_layer(self.fuse(joined)))


class MtpHead(PretrainedHead):
    """It comes with a model, trained already."""

    kind = "mtp"
    title = "MTP head"
    sees_first_token = False
    module: MtpModule
    summary = "This is the model's multi-token prediction head, tuned to it. It makes the same output come faster."
    tags = ("mtp",)
    is_shipped = True
    format_version = 4
    export_formats: ClassVar = {"mtp": "model-with-mtp"}

    # Drafting

    def load(self, tensors: Tensors) -> None:
        self.module = MtpModule(self.parts, tensors)
        self.pack()

    def attach(self, parts: ModelParts, place: int, prefix_only: bool) -> None:
        super().attach(parts, place, prefix_only)
        if not is_packed(self.parts.model):  # the user may have moved or cast the model since
            like = head_like(self.parts)
            self.module.to(like.device)
            if self.module.norm.weight.dtype != like.dtype:
                self.module.to(like.dtype)

    @property
    def draft_layer(self) -> nn.Module:
        return self.module.layer

    def draft(self, tokens: HeadPass) -> Tensor:
        before = tokens.parent_state()
        if tokens.parents_are_verified:
            before = self.model_norm(before)
        return self.module(tokens.state(0), before, tokens.run_layer)

    def normalize(self, output: Tensor) -> Tensor:
        return output

    # Training

    def start_training(self, initial: Tensors | None) -> dict[str, Learned]:
        """Puts LoRA on every linear layer. A mixture's router and routed experts stay as they are."""
        assert initial
        self.module = MtpModule(self.parts, initial)
        keys = {_our_name(key, self.parts.depth).replace("layers.0.", "layer."): key for key in initial}
        return self.add_lora(initial, keys)

    def unroll(self, batch: Batch, steps: int) -> Iterator[Tensor]:
        finals, embeddings = batch.states * batch.sizes[..., None]
        layer = UnrolledLayer(self.parts, self.module.layer, finals, batch.positions, sees_first=False)
        before = self.model_norm(finals)
        for _ in range(steps):
            with self.autocast():
                before = self.module(embeddings, shift(before), layer).float()
            yield before

    # The stored form

    def check(self, tensors: Tensors) -> None:
        """The layer is checked when it is built, which takes too long to do twice."""
        width = self.parts.config.hidden_size
        shapes = {_our_name(key, self.parts.depth): tensor.shape for key, tensor in tensors.items()}
        if shapes.get("fuse.weight") != (width, 2 * width):
            raise SelfSpecError(f"The MTP head does not fit a model of {self.parts.depth} layers and width {width}.")

    @classmethod
    def check_spec(cls, spec: HeadSpec, depth: int | None) -> None:
        if spec.layer or spec.design is None:
            raise ValueError("an MTP head needs a design, and has no layer")
        MtpDesign.model_validate(spec.design)

    # Among a model's own files

    @classmethod
    def may_ship_with(cls, config: PreTrainedConfig) -> bool:
        """A config still tells of a head that was dropped, and Qwen3-Next's never tells."""
        text = config.get_text_config(decoder=True)
        return text.model_type.startswith(QWEN_FAMILIES) or hasattr(text, QWEN_COUNT) or hasattr(text, DEEPSEEK_COUNT)

    @classmethod
    def is_shipped_tensor(cls, key: str, depth: int) -> bool:
        return bool(_our_name(key, depth)) or key.removeprefix(f"model.layers.{depth}.") in COPIES

    @classmethod
    def shipped_with(cls, folder: Path, depth: int) -> tuple[HeadSpec, Tensors] | None:
        """The tensors keep their stored names."""
        tensors = dict[str, Tensor]()
        keys = set[str]()
        for path in sorted(folder.glob("*.safetensors")):
            with safe_open(path, "pt") as file:
                own = file.keys()
                keys.update(own)
                tensors |= {key: file.get_tensor(key) for key in own if _our_name(key, depth)}
        if not any(_our_name(key, depth) == "fuse.weight" for key in tensors):
            return None  # they are only a layer that the config leaves out
        design = {"copies": [name for name in COPIES if f"model.layers.{depth}.{name}" in keys]}
        spec = HeadSpec(kind=cls.kind, design=design, greedy_rates=RATES, sampled_rates=RATES)
        return spec, _without_fp8(tensors, folder)

    # Export

    @torch.no_grad()
    def export(self, format: str, path: Path, source: ExportSource) -> None:
        """The base's copies of the embedding and LM head would be stale, so the fine-tune's take their place."""
        parts = self.parts
        tensors = dict(source.tensors)
        for name in MtpDesign.model_validate(self.spec.design).copies:
            end = parts.embedding if name == COPIES[0] else parts.lm_head
            with align_module_device(end):
                tensors[f"model.layers.{parts.depth}.{name}"] = end.weight.to("cpu", copy=True)
        _add_shard(path, tensors)
        config = json.loads((path / "config.json").read_bytes())
        count = QWEN_COUNT if "mtp.fc.weight" in tensors else DEEPSEEK_COUNT
        config.get("text_config", config)[count] = 1
        (path / "config.json").write_bytes(json_bytes(config))
        # An engine given a wrong head still writes the right text, only slower, so no one else would notice.
        with reading_back():
            files = json.loads((path / SAFE_WEIGHTS_INDEX_NAME).read_bytes())["weight_map"]
            for key, tensor in tensors.items():
                with safe_open(path / files[key], "pt") as file:
                    if not torch.equal(file.get_tensor(key), tensor):
                        raise Mismatch(f"its tensor {key} is not the head's")

    @classmethod
    def engine_commands(cls, format: str, family: str, model: str, export: str) -> str:
        gguf = f"{export}.gguf"
        lines = [
            "# vLLM",
            vllm_command(export, "mtp"),
            "# SGLang",
            sglang_command(export, "EAGLE"),
        ]
        if family in DROPPED_BY_LLAMA_CPP:
            return "\n".join([*lines, f"# llama.cpp's converter leaves out the MTP head of {family}."])
        lines += [
            "# llama.cpp",
            f"python convert_hf_to_gguf.py {shell(export)} --outfile {shell(gguf)}",
            llama_cpp_command("mtp", model=gguf),
        ]
        return "\n".join(lines)


def _add_shard(folder: Path, tensors: Tensors) -> None:
    """Every engine reads an index. Not all read a file that lies beside a single `model.safetensors`."""
    single = folder / SAFE_WEIGHTS_NAME
    if single.exists():
        single = single.rename(folder / "model-00001-of-00001.safetensors")
        with safe_open(single, "pt") as file:
            weights = dict.fromkeys(file.keys(), single.name)
        index = {"metadata": {"total_size": single.stat().st_size}, "weight_map": weights}
    else:
        index = json.loads((folder / SAFE_WEIGHTS_INDEX_NAME).read_bytes())
    save_file(tensors, folder / SHARD, {"format": "pt"})
    index["metadata"]["total_size"] += sum(tensor.nbytes for tensor in tensors.values())
    index["weight_map"] |= dict.fromkeys(tensors, SHARD)
    (folder / SAFE_WEIGHTS_INDEX_NAME).write_bytes(json_bytes(index))


def _our_name(key: str, depth: int) -> str:
    """The name is empty for a tensor that the head has no use for."""
    prefix = f"model.layers.{depth}."
    names = DEEPSEEK_NAMES if key.startswith(prefix) else QWEN_NAMES
    key = key.removeprefix(prefix)
    for theirs, ours in names.items():
        if key.startswith(theirs):
            return ours + key.removeprefix(theirs) if ours else ""
    return ""


def _without_fp8(tensors: Tensors, folder: Path) -> Tensors:
    """FP8 checkpoints hold a scale for each block of weights."""
    tensors = dict(tensors)
    quantization = json.loads((folder / "config.json").read_bytes()).get("quantization_config") or {}
    for name in [name for name in tensors if name.endswith(".weight_scale_inv")]:
        scales = tensors.pop(name)
        key = name.replace("weight_scale_inv", "weight")
        weight = tensors[key]
        for axis, size in enumerate(quantization.get("weight_block_size") or (128, 128)):
            scales = scales.repeat_interleave(size, axis).narrow(axis, 0, weight.shape[axis])
        tensors[key] = (weight.float() * scales).bfloat16()
    return tensors


def _load_layer(parts: ModelParts, tensors: Tensors) -> nn.Module:
    """Loads it as a model's only layer, so that transformers converts the stored weights, and stacks the experts."""
    config = copy.deepcopy(parts.config)
    index = parts.keyed[-1]
    for name, value in list(vars(config).items()):
        if name.endswith("layer_types") and value and len(value) == parts.depth:
            setattr(config, name, [value[index]])
    vars(config).pop("quantization_config", None)
    config.update({"num_hidden_layers": 1, "vocab_size": 1, "pad_token_id": None, "first_k_dense_replace": 0})
    config.update(dict.fromkeys(("bos_token_id", "eos_token_id")))
    ends = {"embed_tokens.weight": torch.zeros(1, config.hidden_size), "norm.weight": torch.zeros(config.hidden_size)}
    settings = {"config": config, "dtype": parts.dtype, "output_loading_info": True, "ignore_mismatched_sizes": True}
    model, report = type(parts.decoder).from_pretrained(None, state_dict=tensors | ends, use_kernels=False, **settings)
    faults = [*report["missing_keys"], *(name for name, *_ in report["mismatched_keys"])]
    if faults:
        raise SelfSpecError(f"The MTP head's {min(faults)} is missing, quantised or misshapen.")
    return model.layers[0]
