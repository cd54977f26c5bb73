"""Throughput by batch size: new tokens a second over all rows, the prompts' time included."""

from functools import partial
from statistics import median

import torch
from common import load_cases, parser, print_markdown, seconds
from torch.nn.utils.rnn import pad_sequence

from selfspec import SelfSpecModel
from selfspec.benchmarking.variants import SHORT_NAMES, stock_models

TURNS = 5  # of `off` and `auto`, which are close enough for a machine's drift to matter

arguments = parser(__doc__, per_task=8).parse_args()
model = SelfSpecModel.from_pretrained(arguments.model, remember=False)
prompts, stock = [case.ids[0] for case in load_cases(model, arguments)], stock_models(model)
entrants = [(base, {}) for base in stock] + [(model, {"speculation": name}) for name in ("off", "auto")]
for entrant, extra in entrants:
    entrant.generate(prompts[0][None].to(model.device), max_new_tokens=4, **extra)


def measure(batch: int) -> list[object]:
    rows, length = (prompts * batch)[:batch], arguments.max_new_tokens
    call = {
        "input_ids": pad_sequence(rows, batch_first=True, padding_side="left"),
        "attention_mask": pad_sequence(list(map(torch.ones_like, rows)), batch_first=True, padding_side="left"),
        "do_sample": False,
    }
    call |= {"max_new_tokens": length, "min_new_tokens": length, "return_dict_in_generate": True}
    times, outputs = [[] for _ in entrants], [None] * len(entrants)

    def run(index: int) -> None:
        entrant, extra = entrants[index]
        outputs[index] = entrant.generate(**call, **extra)

    for index in [*range(len(stock)), *[-2, -1] * TURNS]:
        times[index].append(seconds(partial(run, index), model.device))
    speeds = [round(batch * length / median(part)) for part in times]
    stats, same = outputs[-1].stats, torch.equal(outputs[-1].sequences, outputs[len(stock) - 1].sequences)
    return [batch, *speeds, stats.drafted / batch / stats.rounds, "yes" if same else "no"]


names = [f"stock {SHORT_NAMES[base.dtype]}" for base in stock]
print_markdown(
    ("batch", *names, "`off`", "`auto`", "drafts a row and round", "same output"), map(measure, (1, 2, 4, 8))
)
