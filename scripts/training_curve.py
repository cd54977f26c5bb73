"""Tokens a round of each adapter at speculation="tree", draft_size=8, greedy, against its training tokens."""

from common import load_cases, parser, print_markdown
from matplotlib.figure import Figure

from selfspec import SelfSpecModel
from selfspec.model import runtime_of
from selfspec.timing import time_generation

options = parser(__doc__, per_task=4)
options.add_argument("adapters", nargs="+")
options.add_argument("--plot")
arguments = options.parse_args()


def measure(adapter: str) -> tuple[int, float, float]:
    model = SelfSpecModel.from_pretrained(adapter, low_bit_draft=False, remember=False)
    tree = {"speculation": "tree", "draft_size": 8, "do_sample": False}
    cases = load_cases(model, arguments)
    stats = [time_generation(model.generate, case.ids, arguments.max_new_tokens, **tree).stats for case in cases]
    training = runtime_of(model).adapter.config.training
    return training.tokens, training.minutes, sum(s.new_tokens for s in stats) / sum(s.rounds for s in stats)


rows = sorted(map(measure, arguments.adapters))
print_markdown(("training tokens", "minutes", "tokens a round"), rows)
if arguments.plot:
    figure = Figure(figsize=(6, 3.2), dpi=130, layout="constrained")
    axes = figure.subplots()
    axes.semilogx([row[0] for row in rows], [row[2] for row in rows], "o-", color="#2563eb")
    for tokens, _, per_round in rows:
        axes.annotate(f"{per_round:.2f}", (tokens, per_round), (-8, 7), textcoords="offset points")
    axes.set(xlabel="training tokens", ylabel="tokens a round, tree of 8")
    axes.margins(0.1)
    axes.tick_params(which="minor", labelbottom=False)  # they would overlap
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(arguments.plot)
