"""What remembering gains in a long chat: the first token of its second turn, and the peak memory.

The first turn is a document of about --tokens tokens and a question. `--model tiny-hybrid` makes a small Qwen3.5 with
random weights, and gives it the default model's tokenizer.
"""

import resource
import sys
import tempfile

import psutil
import torch
from common import parser, print_markdown
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from selfspec.chat.templates import ChatTemplate
from selfspec.cli.options import DEFAULT_MODEL
from selfspec.model import SelfSpecModel, runtime_of
from selfspec.runtime.timing import Stopwatch

options = parser(__doc__)
options.add_argument("--tokens", type=int, default=4000)
options.set_defaults(max_new_tokens=32)
arguments = options.parse_args()


def tiny_hybrid(folder: str) -> str:
    tokenizer = AutoTokenizer.from_pretrained(DEFAULT_MODEL)
    sizes = {"hidden_size": 256, "intermediate_size": 768, "num_hidden_layers": 8, "vocab_size": len(tokenizer)}
    heads = {
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "linear_num_key_heads": 4,
        "linear_num_value_heads": 4,
    }
    config = AutoConfig.for_model("qwen3_5_text", **sizes, **heads, eos_token_id=tokenizer.eos_token_id)
    torch.manual_seed(0)
    AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


def turn(chat: list[dict], question: str) -> tuple[int, float]:
    """Adds the question and its answer. Returns the prompt's length, and the seconds to the first token."""
    chat.append({"role": "user", "content": question})
    ids = torch.tensor([ChatTemplate(model.tokenizer).render(chat).tokens()], device=model.device)
    watch = Stopwatch()
    settings = {"max_new_tokens": arguments.max_new_tokens, "do_sample": False, "streamer": watch}
    answer = model.generate(ids, attention_mask=torch.ones_like(ids), **settings)[0, ids.shape[1] :]
    chat.append({"role": "assistant", "content": model.tokenizer.decode(answer, skip_special_tokens=True)})
    return ids.shape[1], watch.result([]).first_token_seconds


def peak_memory() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


with tempfile.TemporaryDirectory() as scratch:
    model = SelfSpecModel.from_pretrained(
        tiny_hybrid(scratch) if arguments.model == "tiny-hybrid" else arguments.model
    )
    rules = " ".join(f"Orders of kind {number} ship within {number + 2} days." for number in range(arguments.tokens))
    document = model.tokenizer.decode(model.tokenizer.encode(rules, verbose=False)[: arguments.tokens - 40])
turn([], "Hello")
loaded = psutil.Process().memory_info().rss
loading_peak = peak_memory()
chat = []
first = turn(chat, f"{document}\n\nWhat is this about?")
second = turn(chat, "Why would a shop have such rules?")
print_markdown(
    ("first prompt", "s to its first token", "second prompt", "s to its first token", "times sooner"),
    [[*first, *second, first[1] / second[1]]],
)
sizes = (loading_peak, loaded, runtime_of(model).caches.latest_size, peak_memory())
header = ("GB at the peak of loading", "once loaded", "of the chat's cache", "at the peak")
print_markdown(header, [[size / 1e9 for size in sizes]])
