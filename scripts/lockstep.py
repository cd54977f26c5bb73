"""`auto` over `off`, taking turns every few tokens, so that a shared machine's slow spells hit both alike."""

import time
from statistics import mean

import torch
from common import load_cases, parser, print_markdown
from greenlet import getcurrent, greenlet

from selfspec import SelfSpecModel

TURN = 8  # tokens
# No drafter can guess a text in which no token occurs twice and every token is drawn nearly blind.
UNDRAFTABLE = {"do_sample": True, "temperature": 20.0, "top_k": 0, "no_repeat_ngram_size": 1}


class Pausing:
    """A streamer that suspends its `generate` after each turn. Its clock runs only while it decodes."""

    def __init__(self) -> None:
        self.tokens, self.seconds, self.resumed = -2, 0.0, 0.0  # the prompt and the first token are not timed

    def put(self, _: torch.Tensor) -> None:
        self.tokens += 1
        if self.tokens > 0:
            self.seconds += time.perf_counter() - self.resumed
        if self.tokens % TURN == 0:
            getcurrent().parent.switch()
        self.resumed = time.perf_counter()

    def end(self) -> None:
        pass


@torch.no_grad()  # or the call that ends first would switch gradients back on for the other
def run_both(model: SelfSpecModel, ids: torch.Tensor, settings: dict) -> dict[str, Pausing]:
    clocks = {"off": Pausing(), "auto": Pausing()}
    calls = [
        greenlet(lambda *_, name=name: model.generate(ids, speculation=name, streamer=clocks[name], **settings))
        for name in clocks
    ]
    while not all(call.dead for call in calls):
        for call in calls:
            if not call.dead:
                call.switch()
    return clocks


def pace(runs: list[dict[str, Pausing]], name: str) -> float:
    return sum(run[name].tokens for run in runs) / sum(run[name].seconds for run in runs)


options = parser(__doc__)
sampling = options.add_mutually_exclusive_group()
sampling.add_argument("--temperature", type=float, default=0)
sampling.add_argument("--undraftable", action="store_true")
arguments = options.parse_args()
model = SelfSpecModel.from_pretrained(arguments.model)
settings = {"do_sample": True, "temperature": arguments.temperature} if arguments.temperature else {"do_sample": False}
settings = (UNDRAFTABLE if arguments.undraftable else settings) | {"max_new_tokens": arguments.max_new_tokens}

torch.manual_seed(0)
cases = load_cases(model, arguments)
run_both(model, min((case.ids for case in cases), key=torch.numel), settings | {"max_new_tokens": 12})  # warms up
by_task: dict[str, list[dict[str, Pausing]]] = {}
for case in cases:
    by_task.setdefault(case.task, []).append(run_both(model, case.ids, settings))

paces = {task: (pace(runs, "off"), pace(runs, "auto")) for task, runs in by_task.items()}
paces["all"] = tuple(map(mean, zip(*paces.values(), strict=True)))
print_markdown(
    ("task", "`off`", "`auto`", "ratio"), [(task, off, auto, auto / off) for task, (off, auto) in paces.items()]
)
