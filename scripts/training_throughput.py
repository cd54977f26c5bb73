"""The teacher's and the head's arithmetic rate, beside the machine's matrix rate."""

import torch
from common import TrainingParts, parser, print_markdown, seconds
from torch.utils.flop_counter import FlopCounterMode
from transformers import AutoModelForCausalLM

from selfspec import SelfSpecModel
from selfspec.adapter.config import Exit
from selfspec.benchmarking.limits import streamed_bytes
from selfspec.model import runtime_of
from selfspec.training.products import fast_products
from selfspec.training.recipe import Recipe
from selfspec.training.text_plans import TextPlanner

TOKENS = 12288

model = SelfSpecModel.from_pretrained(parser(__doc__).parse_args().model)
device, parts = model.device, TrainingParts(runtime_of(model).backend, Exit(layer=2, rank=96), vocabulary=4096)
square = torch.randn(2048, 2048, dtype=parts.student.dtype, device=device)
machine = 2 * 2048**3 / seconds(lambda: square @ square, device, 10)

plans = TextPlanner(model.tokenizer, Recipe(), None, False, 2048).training(0, 1, 0)
teacher = seconds(lambda: parts.write(plans, TOKENS, 48, {model.tokenizer.eos_token_id}), device)
parts.begin()
with fast_products(device):
    head = seconds(parts.learn_one_epoch, device)
with FlopCounterMode(display=False) as counter:
    parts.learn_one_epoch()

with torch.device("meta"):
    in_16_bits = AutoModelForCausalLM.from_config(model.config).bfloat16()
# Two operations for each 16-bit weight. Reading the prompts is timed, but not counted as work.
work = {
    "teacher": (TOKENS * streamed_bytes(in_16_bits), teacher),
    "head, one epoch": (counter.get_total_flops(), head),
}
print(f"Matrix rate in {square.dtype}: {machine / 1e9:.0f} GFLOP/s\n")
print_markdown(
    ("", "tokens/s", "GFLOP/s", "of the matrix rate"),
    [
        (name, round(TOKENS / t), round(flops / t / 1e9), f"{flops / t / machine:.0%}")
        for name, (flops, t) in work.items()
    ],
)
