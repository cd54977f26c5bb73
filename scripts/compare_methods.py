"""Every method at one draft size, in turns, with standard errors over the prompts."""

import statistics

from common import load_cases, parser, print_markdown

from selfspec import SelfSpecModel
from selfspec.benchmarking.results import time_all
from selfspec.benchmarking.variants import variant

options = parser(__doc__, per_task=8)
options.add_argument("--draft-size", type=int, default=4)
options.add_argument("--temperatures", type=float, nargs="+", default=[0.7, 1.0])
arguments = options.parse_args()
model, size = SelfSpecModel.from_pretrained(arguments.model), {"draft_size": arguments.draft_size}
shapes = {
    "`off`": {"speculation": "off"},
    "`auto`": {"speculation": "auto"},
    "`tree`, length 2": {"speculation": "tree", "draft_length": 2, **size},
    "`sequoia`": {"speculation": "sequoia", **size},
    **{
        f"`{name}`, 1 chain": {"speculation": name, "draft_width": 1, **size}
        for name in ("speculative", "block", "spectr-gbv")
    },
    **{
        f"`{name}`, 2 chains": {"speculation": name, "draft_width": 2, **size}
        for name in ("spectr", "specinfer", "block", "spectr-gbv", "spectr-block")
    },
}


def ratio(tops: list[float], bottoms: list[float], digits: int) -> str:
    """A ratio of sums, with its standard error."""
    value = sum(tops) / sum(bottoms)
    residuals = [top - value * bottom for top, bottom in zip(tops, bottoms, strict=True)]
    return f"{value:.{digits}f} ± {statistics.stdev(residuals) * len(tops) ** 0.5 / sum(bottoms):.{digits}f}"


entrants, cases = [variant(name, model, **shape) for name, shape in shapes.items()], load_cases(model, arguments)
rows = {name: [name] for name in shapes}
for temperature in arguments.temperatures:
    results = time_all(entrants, cases, arguments.max_new_tokens, {"do_sample": True, "temperature": temperature})
    for result in results:
        runs = result.runs
        rows[result.name].append(ratio([r.stats.new_tokens for r in runs], [r.stats.rounds for r in runs], 2))
        rows[result.name].append(ratio([r.decoded for r in runs], [r.decoding_seconds for r in runs], 0))
    print(
        f"T={temperature}: {len(cases)} prompts, at least {min(r.stats.new_tokens for r in results)} tokens a method"
    )
columns = [f"T={t:g}: {what}" for t in arguments.temperatures for what in ("tokens a round", "tokens/s")]
print_markdown(("", *columns), rows.values())
