"""How much requests gain by sharing their passes off the CPU kernel, in two parts.

batch   whole answers to 16 prompts, as `--prompts` gives them, beside stock's padded batch. Set SELFSPEC_KERNEL=0
packed  1 and 4 requests on a small DeepSeek-V3 with random weights, of which only the matrices run in the kernel
"""

import logging
import time
from statistics import median

import torch
from common import load_cases, parser, print_markdown
from family_speed import build
from transformers import AutoModelForCausalLM

from selfspec.backends.cpu.packing import pack_model
from selfspec.bench.crowds import answer_all, crowd_pace
from selfspec.model import SelfSpecModel, runtime_of
from selfspec.runtime.scheduler import MAX_RUNNING, Scheduler
from selfspec.runtime.task import PolledTask

options = parser(__doc__, per_task=3)
options.add_argument("part", choices=["batch", "packed"])
options.add_argument("--turns", type=int, default=3, help="times that each measurement is made")
arguments = options.parse_args()


def race_a_batch() -> None:
    model = SelfSpecModel.from_pretrained(arguments.model, dtype=torch.float32, remember=False)
    stock = AutoModelForCausalLM.from_pretrained(arguments.model, dtype=torch.float32).to(model.device)
    prompts = [case.ids[0].tolist() for case in load_cases(model, arguments)][:MAX_RUNNING]
    call = {"max_new_tokens": arguments.max_new_tokens, "do_sample": False}
    padded = model.tokenizer.pad({"input_ids": prompts}, return_tensors="pt").to(model.device)
    seconds = {"stock": [], "off": [], "auto": []}
    for _ in range(arguments.turns):
        start = time.perf_counter()
        expected = stock.generate(**padded, **call)[:, padded.input_ids.shape[1] :].tolist()
        seconds["stock"].append(time.perf_counter() - start)
        for method in ("off", "auto"):
            tasks = [PolledTask(ids=ids, arguments=call | {"speculation": method}) for ids in prompts]
            start = time.perf_counter()
            answer_all(Scheduler(runtime_of(model)), tasks)
            seconds[method].append(time.perf_counter() - start)
    same = sum(task.tokens == row[: len(task.tokens)] for task, row in zip(tasks, expected, strict=True))
    theirs = median(seconds["stock"])
    rows = [(name, median(times), theirs / median(times)) for name, times in seconds.items()]
    print_markdown(("", "seconds", "over stock"), rows)
    print(f"{same} of {len(prompts)} answers are stock's. The prompts have {padded.attention_mask.sum()} tokens.")


def race_one_against_four() -> None:
    base = build("Moonlight-16B-A3B")
    pack_model(base)
    model = SelfSpecModel.from_model(base)
    turns = [[crowd_pace(model, rows, steps=24) for rows in (1, 4)] for _ in range(arguments.turns)]
    one, four = map(median, zip(*turns, strict=True))
    print(f"It runs {runtime_of(model).backend.description}.")
    print_markdown(("one request, tokens/s", "four", "gain"), [(one, four, four / one)])


logging.disable(logging.WARNING)
race_a_batch() if arguments.part == "batch" else race_one_against_four()
