"""What the memory gains: the first token of a prompt that shares its start, and the rounds of a repeated request."""

from statistics import median

import torch
from common import load_cases, parser, print_markdown

from selfspec.generation.timing import Timed, time_generation
from selfspec.model import SelfSpecModel

SHARED = 0.9

options = parser(__doc__, per_task=1)
options.add_argument("--lengths", type=int, nargs="*", default=[400, 800], help="of the prompts that share a start")
options.add_argument("--turns", type=int, default=5)
arguments = options.parse_args()
model = SelfSpecModel.from_pretrained(arguments.model)


def ask(ids: torch.Tensor, tokens: int) -> Timed:
    return time_generation(model.generate, ids.to(model.device), tokens, do_sample=False)


def first_token(length: int) -> list[object]:
    """Reading takes the same time whatever the tokens, so they are random."""
    cold, warm, is_same, shared = [], [], True, int(SHARED * length)
    for _ in range(arguments.turns):
        first, second = torch.randint(model.config.vocab_size, (2, 1, length))
        second[:, :shared] = first[:, :shared]
        model.forget()
        cold.append(ask(second, 4))
        model.forget()
        ask(first, 1)
        warm.append(ask(second, 4))
        is_same &= cold[-1].tokens == warm[-1].tokens
    before, after = (1000 * median(run.first_token_seconds for run in runs) for runs in (cold, warm))
    return [length, round(before), round(after), before / after, "yes" if is_same else "no"]


def repeat(ids: torch.Tensor) -> list[object]:
    model.forget()
    runs = [ask(ids, arguments.max_new_tokens) for _ in range(2)]
    rounds = [run.stats.tokens_per_round for run in runs]
    speeds = [round(run.decoded / run.decoding_seconds) for run in runs]
    return [len(runs[0].tokens), *rounds, *speeds, "yes" if runs[0].tokens == runs[1].tokens else "no"]


torch.manual_seed(0)
print_markdown(("prompt", "ms alone", "ms shared", "sooner", "same output"), map(first_token, arguments.lengths))
header = ("answer", "tokens a round", "repeated", "tokens/s", "repeated", "same output")
print_markdown(header, (repeat(case.ids) for case in load_cases(model, arguments)))
