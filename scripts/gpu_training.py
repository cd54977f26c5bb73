"""A real training run on random weights in a real model's shape: its rates, memory and disk. It downloads nothing."""

import argparse
import tempfile
import time
from collections import Counter
from pathlib import Path
from unittest import mock

import torch
from shapes import SHAPES, random_model
from tokenizers import Tokenizer, models, pre_tokenizers, trainers
from transformers import PreTrainedTokenizerFast

from selfspec.system.machine import best_device, describe, synchronize
from selfspec.training import run
from selfspec.training.recipe import load_recipe
from selfspec.training.text_plans import OPENINGS
from selfspec.training.trainer import Trainer

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--shape", choices=SHAPES, default="Llama-3.1-8B")
parser.add_argument("--recipe", type=Path)
parser.add_argument("--tokens", type=int, default=32768)
parser.add_argument("--gigabytes", type=float, help="lets this process use only so much of the GPU")
options, device = parser.parse_args(), best_device()
if options.gigabytes:
    torch.cuda.set_per_process_memory_fraction(options.gigabytes * 1e9 / torch.cuda.mem_get_info()[1])
seconds: Counter[str] = Counter()
peaks: Counter[str] = Counter()
files: dict[str, int] = {}


def word_tokenizer() -> PreTrainedTokenizerFast:
    """A token for each word of the built-in prompts, which makes them about as long as a real tokenizer would."""
    words = Tokenizer(models.WordLevel(unk_token="?"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    words.train([str(OPENINGS)], trainers.WordLevelTrainer(vocab_size=1000, special_tokens=["?"], show_progress=False))
    template = "{% for message in messages %}A question: {{ message.content }}{% endfor %} Answer:"
    return PreTrainedTokenizerFast(tokenizer_object=words, chat_template=template)


def watch(owner: object, name: str, part: str) -> mock._patch:
    method = getattr(owner, name)

    def watched(*arguments):
        start = time.perf_counter()
        result = method(*arguments)
        synchronize(device)
        seconds[part] += time.perf_counter() - start
        if device.type == "cuda":
            peaks[part] = max(peaks[part], torch.cuda.max_memory_allocated())
            torch.cuda.reset_peak_memory_stats()
        files.update({path.name.split("-")[0]: path.stat().st_size for path in output.glob("[cw]*.safetensors")})
        return result

    return mock.patch.object(owner, name, watched)


base = random_model(options.shape, device)
with tempfile.TemporaryDirectory() as folder:
    base.config.save_pretrained(folder)
    output = Path(folder, "head")
    with (
        mock.patch.multiple(run, load_base=lambda *_, **__: base, load_tokenizer=lambda *_, **__: word_tokenizer()),
        watch(Trainer, "_fill_buffer", "the teacher"),
        watch(Trainer, "_learn", "the heads"),
        watch(run, "save_checkpoint", "checkpoints"),
        watch(run._Run, "finish", "scoring and saving"),
    ):
        outcome = run.train(run.Job(folder, output, load_recipe(options.recipe, tokens=options.tokens)))

sizes = outcome.adapter.config.training.recipe
print(f"{describe(device)}: {len(outcome.forecasts)} heads, {sizes['teacher_rows']} rows, {options.tokens:,} tokens.")
for part, spent in seconds.items():
    print(f"{part}: {spent:.1f} s, {options.tokens / spent:,.0f} tokens/s, peak {peaks[part] / 1e9:.1f} GB")
print(", ".join(f"{name}: {size / 1e9:.2f} GB" for name, size in files.items()))
