"""Models with random weights in the shapes of real ones, for timing a GPU with no download."""

import torch
from transformers import AutoConfig, AutoModelForCausalLM, GenerationConfig, PreTrainedModel

SIZES = ("vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads")
# name -> family, the sizes above, other settings, and the sampling that the model ships with
SHAPES = {
    "Llama-3.1-8B": (
        "llama",
        (128256, 4096, 14336, 32, 32),
        {"num_key_value_heads": 8},
        {"temperature": 0.6, "top_p": 0.9},
    ),
    "Qwen2.5-1.5B": (
        "qwen2",
        (151936, 1536, 8960, 28, 12),
        {"num_key_value_heads": 2, "tie_word_embeddings": True},
        {"temperature": 0.7, "top_p": 0.8, "top_k": 20, "repetition_penalty": 1.1},
    ),
    "tiny": ("llama", (1024, 64, 128, 4, 8), {"num_key_value_heads": 2}, {"top_p": 0.9}),  # checks a script itself
}


def random_model(shape: str, device: torch.device) -> PreTrainedModel:
    family, sizes, settings, sampling = SHAPES[shape]
    settings = dict(zip(SIZES, sizes, strict=True)) | settings
    config = AutoConfig.for_model(family, **settings, max_position_embeddings=32768, eos_token_id=None)
    torch.manual_seed(0)
    with device:
        model = AutoModelForCausalLM.from_config(
            config, dtype=torch.bfloat16 if device.type == "cuda" else torch.float32
        )
    model.generation_config = GenerationConfig(do_sample=True, pad_token_id=0, **sampling)
    return model.eval()
