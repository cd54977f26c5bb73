"""Times a draft of published heads' shapes on a CPU, with random weights, over a few layers of their models."""

import logging
from itertools import starmap

import torch
from common import print_markdown
from family_speed import SHAPES, build

from selfspec.backends.choosing import choose_backend
from selfspec.backends.cpu.packing import pack_model
from selfspec.heads.drafting import HeadLoader
from selfspec.heads.kinds import PUBLISHED, set_of
from selfspec.heads.layouts import Layout
from selfspec.runtime.tuning import measure_costs

SHAPES["Qwen3-4B"] = ("qwen3", 4, 4, (151936, 2560, 9728, 32, 8), {"head_dim": 128})
family, layers, _, sizes, settings = SHAPES["Gemma-4-E2B"]
SHAPES["Gemma-4-E2B"] = (family, layers, layers, sizes, settings | {"vocab_size_per_layer_input": sizes[0]})

QWEN = {"vocab_size": 151936, "intermediate_size": 9728, "num_attention_heads": 32, "num_key_value_heads": 8}
QWEN |= {"head_dim": 128, "num_hidden_layers": 1}
BLOCK = QWEN | {"num_hidden_layers": 5, "target_layer_ids": [0, 0, 1, 1, 2], "mask_token_id": 0}
GEMMA = {"model_type": "gemma4_text", "vocab_size": 262144, "hidden_size": 256, "intermediate_size": 2048}
GEMMA |= {"num_hidden_layers": 4, "num_attention_heads": 4, "num_key_value_heads": 1}
GEMMA |= {"layer_types": ["sliding_attention"] * 3 + ["full_attention"]}
GEMMA |= {"hidden_size_per_layer_input": 0, "vocab_size_per_layer_input": 0}
ASSISTANT = {"model_type": "gemma4_assistant", "text_config": GEMMA, "use_ordered_embeddings": True}
# Each has a model, an architecture, a config, and the shape of its own LM head if it has one.
HEADS = [
    ("Qwen3-4B", "Eagle3LlamaForCausalLM", QWEN, (32000, 2560)),
    ("Qwen3-4B", "DFlashDraftModel", BLOCK | {"block_size": 16}, None),
    ("Qwen3-4B", "Qwen3DSparkModel", BLOCK | {"block_size": 7, "markov_rank": 256}, (151936, 2560)),
    ("Gemma-4-E2B", "Gemma4AssistantForCausalLM", ASSISTANT, (262144, 256)),
]


def random_tensor(name, shape):
    if name.endswith("token_ordering"):
        return torch.randperm(shape[0])
    noise = 0.02 * torch.randn(shape[-1]) + (len(shape) == 1)
    return noise.bfloat16().expand(shape).contiguous()


def time_head(name, architecture, config, rows):
    model = build(name)
    pack_model(model)
    backend = choose_backend(model)
    kind = next(kind for kind in PUBLISHED if architecture in kind.architectures)
    layout = Layout(architecture, config | {"architectures": [architecture]})
    head = kind(backend.parts, kind.published_spec(layout, backend.parts.config))
    shapes = head.stored_shapes() | ({"lm_head.weight": rows} if rows else {})
    head.load({key: random_tensor(key, shape) for key, shape in shapes.items()})
    costs = measure_costs(backend, HeadLoader(backend, set_of(head)), repeats=2)
    return name, architecture, 1000 * costs.block, 1000 * costs.head


logging.disable(logging.WARNING)
with torch.no_grad():
    print_markdown(("model", "head", "the block, ms", "each level, ms"), starmap(time_head, HEADS))
