"""What a plain step costs beyond its matmuls, and where a round spends its time."""

import time
from collections import Counter
from statistics import median

import torch
from common import load_cases, parser, print_markdown

from selfspec.backends.cpu.backend import CpuBackend
from selfspec.backends.cpu.packing import pack_matrix
from selfspec.backends.eager.backend import EagerBackend
from selfspec.bench.limits import streamed_bytes
from selfspec.bench.results import pace
from selfspec.decoding.cache import KVCache
from selfspec.decoding.decoder import Decoder
from selfspec.decoding.matching import DeviceMatching, HostMatching
from selfspec.drafting.auto import AutoDrafter
from selfspec.drafting.low_bit import LowBitDrafter
from selfspec.drafting.planner import Planner
from selfspec.drafting.tree import TreeDrafter
from selfspec.heads.drafting import DraftHeads
from selfspec.model import SelfSpecModel
from selfspec.runtime.timing import time_generation
from selfspec.utils.machine import best_time

PARTS = {
    "verifying": [(EagerBackend, "verify"), (CpuBackend, "verify")],
    "the head, with its trunk": [(DraftHeads, "logits"), (DraftHeads, "catch_up")],
    "growing the tree": [(TreeDrafter, "draft_to")],
    "the planner and n-gram lookup": [
        (LowBitDrafter, "draft"),
        (LowBitDrafter, "observe"),
        (AutoDrafter, "draft"),
        (AutoDrafter, "observe"),
        (Planner, "go_deeper"),
        (Planner, "leaves"),
    ],
    "the low-bit draft": [(LowBitDrafter, "_decode_ahead"), (LowBitDrafter, "_tree")],
    "accepting and committing": [(HostMatching, "accept"), (DeviceMatching, "accept")],
    "moving the accepted path": [(KVCache, "keep")],
    "other": [(Decoder, "step")],
}
spent: Counter[str] = Counter()
running: list[str] = []


def charge(owner: type, name: str, part: str) -> None:
    """Charges a method's own time, within rounds, to `part`. The low-bit draft keeps all that it calls."""
    method = getattr(owner, name)

    def timed(*arguments, **keywords):
        if (not running and part != "other") or "the low-bit draft" in running:
            return method(*arguments, **keywords)
        running.append(part)
        start = time.perf_counter()
        result = method(*arguments, **keywords)
        elapsed = time.perf_counter() - start
        spent[running.pop()] += elapsed
        if running:
            spent[running[-1]] -= elapsed
        return result

    setattr(owner, name, timed)


def step_over_matmuls(model: SelfSpecModel, ids: torch.Tensor) -> float:
    """The matmuls alone are timed as a single one, over a matrix as large as all of the model's."""
    width = model.config.hidden_size
    matrix = pack_matrix(torch.ones(streamed_bytes(model.base) // 2 // width, width, dtype=torch.float16))
    ratios = []
    for _ in range(9):
        step = 1 / pace([time_generation(model.generate, ids, 17, speculation="off", min_new_tokens=17)])
        ratios.append(step / median(best_time(lambda: matrix(torch.ones(1, width)), model.device) for _ in range(16)))
    return median(ratios)


arguments = parser(__doc__).parse_args()
model = SelfSpecModel.from_pretrained(arguments.model, remember=False)
new = arguments.max_new_tokens
cases = load_cases(model, arguments)

if model.device.type == "cpu":
    shortest = min((case.ids for case in cases), key=torch.numel)
    print(f"A plain step takes {step_over_matmuls(model, shortest):.2f} times as long as its matmuls alone.")

for part, methods in PARTS.items():
    for owner, name in methods:
        charge(owner, name, part)
stats = [
    model.generate(case.ids, max_new_tokens=new, do_sample=False, return_dict_in_generate=True).stats for case in cases
]
rounds = sum(part.rounds - 1 for part in stats)
print(
    *(
        f"{name} a round: {sum(vars(s)[name] for s in stats) / rounds:.2f}."
        for name in ("accepted", "drafted", "draft_levels")
    )
)
print_markdown(
    ("part", "ms a round", "share"), [(p, 1000 * spent[p] / rounds, f"{spent[p] / spent.total():.0%}") for p in PARTS]
)
