"""`auto` over `off`, taking turns every few tokens, so that a shared machine's slow spells hit both alike."""

import time

import torch
from common import generate_settings, load_cases, parser, print_markdown
from greenlet import getcurrent, greenlet

from selfspec import SelfSpecModel
from selfspec.benchmarking.results import WARM_UP_TOKENS, Result
from selfspec.timing import Timed

TURN = 8  # tokens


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
def run_both(model: SelfSpecModel, ids: torch.Tensor, settings: dict) -> dict[str, Timed]:
    clocks = {"off": Pausing(), "auto": Pausing()}
    calls = [
        greenlet(lambda *_, name=name: model.generate(ids, speculation=name, streamer=clocks[name], **settings))
        for name in clocks
    ]
    while not all(call.dead for call in calls):
        for call in calls:
            if not call.dead:
                call.switch()
    return {name: Timed([], 0, decoding_seconds=clock.seconds, decoded=clock.tokens) for name, clock in clocks.items()}


options = parser(__doc__)
sampling = options.add_mutually_exclusive_group()
sampling.add_argument("--temperature", type=float, default=0)
sampling.add_argument("--undraftable", action="store_true")
arguments = options.parse_args()
model = SelfSpecModel.from_pretrained(arguments.model, remember=False)
settings = generate_settings(arguments)

torch.manual_seed(0)
cases = load_cases(model, arguments)
run_both(model, min((case.ids for case in cases), key=torch.numel), settings | {"max_new_tokens": WARM_UP_TOKENS})
runs = [run_both(model, case.ids, settings) for case in cases]
off, auto = (Result(name, name, cases, [run[name] for run in runs]) for name in ("off", "auto"))

paces = [(task, off.by_task[task], auto.by_task[task]) for task in off.by_task]
paces.append(("all", off.tokens_per_second, auto.tokens_per_second))
print_markdown(
    ("task", "`off`", "`auto`", "ratio"), [(task, plain, fast, fast / plain) for task, plain, fast in paces]
)
