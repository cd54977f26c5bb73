"""Fine-tunes as people save them, for every way to load one."""

import functools
import warnings
from dataclasses import dataclass, field

import peft
import torch
from transformers import AutoModelForCausalLM

from tests import tiny

lora = functools.partial(peft.LoraConfig, task_type="CAUSAL_LM", target_modules="all-linear")
ENDS = ["embed_tokens", "lm_head"]
NEW_TOKENS = ["<new>", "<newer>"]


@dataclass(frozen=True)
class Kind:
    family: str
    settings: dict = field(default_factory=dict)  # of the LoRA
    size: int | None = None  # of the embedding, after two tokens were added
    base_size: int = tiny.VOCABULARY
    is_on_kernel: bool = True
    method: object = lora

    def save(self, folder, dtype=torch.float32):
        """Returns the fine-tune's folder, and the model that was saved there."""
        return save_trained(
            folder, self.method(**self.settings), self.family, self.size, dtype, vocab_size=self.base_size
        )


KINDS = {
    "plain": Kind("llama"),
    "added tokens": Kind("llama", size=262),
    "added tokens, tied": Kind("llama3", size=262),
    "added tokens, saved ends": Kind("llama", {"modules_to_save": ENDS}, size=262),
    "added tokens, saved ends, padded": Kind("llama3", {"modules_to_save": ENDS}, size=320),
    "added tokens, shrunk": Kind("llama", {"modules_to_save": ENDS}, size=262, base_size=320),
    "added tokens, ends kept tied": Kind("llama3", {"modules_to_save": ENDS[:1], "ensure_weight_tying": True}, 262),
    "added tokens, saved LM head, scaled": Kind("gemma3", {"modules_to_save": ENDS[1:]}, size=262),
    "added tokens, LoRA on the ends": Kind("llama", {"target_modules": ENDS}, size=320),
    "added tokens, trainable": Kind("llama3", {"trainable_token_indices": [260, 261]}, 262, is_on_kernel=False),
    "saved ends, tied": Kind("llama3", {"modules_to_save": ENDS}),
    "saved norms and MLPs": Kind("gemma3", {"target_modules": ["q_proj"], "modules_to_save": ["norm", "mlp"]}),
    "saved biases": Kind("qwen2", {"bias": "all"}),
    "LoRA on the ends": Kind("llama3", {"target_modules": ENDS}),
    "trainable tokens": Kind("llama3", {"trainable_token_indices": [1, 5, 9]}, is_on_kernel=False),
    "experts": Kind("qwen3_moe", is_on_kernel=False),
    "DoRA": Kind("gemma3", {"use_dora": True}, is_on_kernel=False),
    "repeated layers": Kind("llama", {"layer_replication": [(0, 3), (1, 4)]}),
    "IA3": Kind("llama", {"task_type": "CAUSAL_LM"}, is_on_kernel=False, method=peft.IA3Config),
}


def save_trained(folder, config, family="llama", size=None, dtype=torch.float32, **changes):
    """The base is stored in `dtype`, and fine-tuned in float32."""
    base_folder = tiny.save_model(folder / "base", family, dtype=dtype, **changes)
    base = AutoModelForCausalLM.from_pretrained(base_folder, dtype=torch.float32)
    tuned = folder / "my tune"
    if size:
        tokenizer = tiny.make_tokenizer()
        tokenizer.add_tokens(NEW_TOKENS)
        tokenizer.save_pretrained(tuned)
        base.resize_token_embeddings(size, mean_resizing=False)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        model = peft.get_peft_model(base, config).eval()
        for weight in model.parameters():
            if weight.requires_grad:
                weight.data += 0.2 * torch.randn_like(weight)
        model.save_pretrained(tuned)
    return tuned, model
