"""Times a few layers of real models' shapes on a CPU, with random bfloat16 weights.

    python scripts/family_speed.py [NAME ...]

The vocabulary is cut in the same proportion as the layers, so that the LM head keeps its share of a step.
"""

import argparse
import logging
from statistics import median
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForCausalLM

from selfspec.backends.cpu.packing import pack_model
from selfspec.decoding.backend import Backend, Options
from selfspec.decoding.tree import Tree
from selfspec.model import SelfSpecModel, runtime_of
from selfspec.utils.machine import best_time, describe

CPU = torch.device("cpu")
CONTEXT = 64
REPEATS = 15
NEW_TOKENS = 8
SIZES = ("vocab_size", "hidden_size", "intermediate_size", "num_attention_heads", "num_key_value_heads")
LINEAR = {"layer_types": ["linear_attention"] * 3 + ["full_attention"]}
DELTA_NET = LINEAR | {"head_dim": 256, "linear_num_key_heads": 16, "linear_num_value_heads": 16}
MAMBA = LINEAR | {"mamba_n_heads": 64, "mamba_d_state": 128, "num_local_experts": 0, "shared_intermediate_size": 8192}
CONVOLUTION = {"layer_types": ["conv", "conv", "full_attention"], "block_auto_adjust_ff_dim": False}
SHARED_KEYS = {"layer_types": [f"{kind}_attention" for kind in ("sliding", "full", "sliding", "sliding", "full")]}
SHARED_KEYS |= {"num_kv_shared_layers": 3, "use_double_wide_mlp": True, "vocab_size_per_layer_input": 262144 // 7}
EXPERTS = {"head_dim": 128, "num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768}
LATENT = {"q_lora_rank": None, "first_k_dense_replace": 1, "n_group": 1, "topk_group": 1}
LATENT |= {"n_routed_experts": 64, "n_shared_experts": 2, "num_experts_per_tok": 6, "moe_intermediate_size": 1408}
# name -> family, the layers built and the real number, the sizes above, and other settings
SHAPES: dict[str, tuple[str, int, int, tuple[int, ...], dict[str, Any]]] = {
    "Llama-3.2-3B": ("llama", 2, 28, (128256, 3072, 8192, 24, 8), {}),
    "Phi-4-mini": ("phi3", 2, 32, (200064, 3072, 8192, 24, 8), {"partial_rotary_factor": 0.75}),
    "SmolLM3-3B": ("smollm3", 4, 36, (128256, 2048, 11008, 16, 4), {}),
    "Gemma-3-4B": ("gemma3_text", 2, 34, (262208, 2560, 10240, 8, 4), {}),
    "Granite-3.3-2B": ("granite", 3, 40, (49159, 2048, 8192, 32, 8), {"residual_multiplier": 0.22}),
    "Qwen3.5-0.8B": ("qwen3_5_text", 24, 24, (248320, 1024, 3584, 8, 2), DELTA_NET),
    "Qwen3.5-2B": ("qwen3_5_text", 4, 24, (248320, 2048, 6144, 8, 2), DELTA_NET),
    "Gemma-4-E2B": ("gemma4_text", 5, 35, (262144, 1536, 6144, 8, 1), SHARED_KEYS),
    "LFM2-1.2B": ("lfm2", 6, 16, (65536, 2048, 8192, 32, 8), CONVOLUTION),
    "granite-4.0-h-micro": ("granitemoehybrid", 4, 40, (100352, 2048, 8192, 32, 8), MAMBA),
    "Qwen3-30B-A3B": ("qwen3_moe", 2, 48, (151936, 2048, 6144, 32, 4), EXPERTS),
    "Moonlight-16B-A3B": ("deepseek_v3", 3, 27, (163840, 2048, 11264, 16, 16), LATENT),
}


def build(name: str) -> Any:
    family, layers, depth, sizes, settings = SHAPES[name]
    settings = dict(zip(SIZES, sizes, strict=True)) | settings | {"vocab_size": sizes[0] * layers // depth}
    if pattern := settings.get("layer_types"):
        settings["layer_types"] = pattern * (layers // len(pattern))
    tokens = dict.fromkeys(("pad_token_id", "bos_token_id", "eos_token_id"))
    config = AutoConfig.for_model(family, num_hidden_layers=layers, **settings, **tokens)
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    model.to_empty(device="cpu").requires_grad_(False)
    noise = (0.02 * torch.randn(1_000_003)).bfloat16()  # repeated, since drawing every weight takes long
    for weight in model.parameters():
        mean = 1 if weight.ndim == 1 else 0  # a norm's weights lie around 1
        for part in weight.view(-1).split(len(noise)):
            part.copy_(noise[: len(part)] + mean)
    model.model.rotary_emb = model.model.rotary_emb and type(model.model.rotary_emb)(config)
    for name, buffer in model.named_buffers():
        if name.endswith(("embed_scale", "layer_scalar")):
            buffer.fill_(1)
        elif name.endswith("correction_bias"):  # or it would choose the same experts for every token
            buffer.zero_()
    return model.eval()


def time_a_token(model: Any, **arguments: Any) -> float:
    """Of `generate`, without the prompt's time."""

    def best(count: int) -> float:
        prompt = torch.tensor([[1, 2]])
        return best_time(lambda: model.generate(prompt, max_new_tokens=count, **arguments), CPU, 2)

    return (best(1 + NEW_TOKENS) - best(1)) / NEW_TOKENS


def time_rounds(backend: Backend) -> list[float]:
    """A step, a pass over four tokens, and a step in 4 bits. Each includes committing the one before it."""
    cache = backend.new_cache(1, CONTEXT + 4 * REPEATS * 3)
    times = []
    with backend.autograd_off():
        backend.prefill([list(range(CONTEXT))], [0], cache)

        def step(runner: Backend, tree: Tree, length: int) -> None:
            runner.verify(tree, cache)
            cache.reserve([length + 1], 4)

        cache.reserve([CONTEXT], 4)
        for turn in range(3 * REPEATS):
            tree = Tree.of_chain(torch.randint(1000, (1, 4 if turn % 3 == 1 else 1)))
            runner = backend.low_bit if turn % 3 == 2 else backend
            times.append(best_time(lambda: step(runner, tree, CONTEXT + turn), CPU))  # noqa: B023
    return [median(times[kind::3]) for kind in range(3)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*", default=list(SHAPES), help=", ".join(SHAPES))
    names = parser.parse_args().names
    logging.disable(logging.WARNING)
    print(describe(CPU))
    print(
        "| Shape | Layers | Step, ms | 4 tokens, in steps | 4-bit step | `off` over stock in bfloat16 | in float32 |"
    )
    for name in names:
        torch.manual_seed(0)
        base = build(name)
        stock = [time_a_token(base), time_a_token(base.float())]
        pack_model(base)
        model = SelfSpecModel.from_model(base, remember=False)
        backend = runtime_of(model).backend
        assert backend.traits.traces, backend.notice
        one, four, low = time_rounds(type(backend)(backend.parts, Options(low_bit_draft=True)))  # type: ignore[call-arg]
        off = time_a_token(model, speculation="off")
        (_, layers, depth, *_) = SHAPES[name]
        figures = " | ".join(f"{ratio:.2f}" for ratio in (four / one, low / one, stock[0] / off, stock[1] / off))
        print(f"| {name} | {layers} of {depth} | {1000 * one:.1f} | {figures} |", flush=True)


if __name__ == "__main__":
    main()
