"""Throughput by batch size: new tokens a second over all rows, the prompts' time included."""

import torch
from common import load_cases, parser, print_markdown, seconds
from torch.nn.utils.rnn import pad_sequence

from selfspec import SelfSpecModel
from selfspec.benchmarking.contestants import SHORT_NAMES, stock_models

arguments = parser(__doc__, per_task=8).parse_args()
model = SelfSpecModel.from_pretrained(arguments.model)
prompts, stock = [case.ids[0] for case in load_cases(model, arguments)], stock_models(model)
entrants = [(base, {}) for base in stock] + [(model, {"speculation": name}) for name in ("off", "auto")]


def measure(batch: int) -> list[object]:
    rows, length = (prompts * batch)[:batch], arguments.max_new_tokens
    call = {
        "input_ids": pad_sequence(rows, batch_first=True, padding_side="left"),
        "attention_mask": pad_sequence(list(map(torch.ones_like, rows)), batch_first=True, padding_side="left"),
        "do_sample": False,
    }
    speeds, outputs = [], []
    for entrant, extra in entrants:
        entrant.generate(**call, **extra, max_new_tokens=2)
        whole = call | extra | {"max_new_tokens": length, "min_new_tokens": length, "return_dict_in_generate": True}
        speeds.append(
            round(batch * length / seconds(lambda e=entrant, w=whole: outputs.append(e.generate(**w)), model.device))
        )
    stats, same = outputs[-1].stats, torch.equal(outputs[-1].sequences, outputs[len(stock) - 1].sequences)
    return [batch, *speeds, stats.drafted / batch / stats.rounds, "yes" if same else "no"]


names = [f"stock {SHORT_NAMES[base.dtype]}" for base in stock]
print_markdown(
    ("batch", *names, "`off`", "`auto`", "drafts a row and round", "same output"), map(measure, (1, 2, 4, 8))
)
