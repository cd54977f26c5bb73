"""Entrants in processes of their own, taking turns every few tokens, so that a machine's slow spells hit all alike.

An entrant is a method, and then any of: `8bit`, `4bit`, `no-low-bit`, `@MODEL` for another model, and `release`
for the selfspec in the folder `--release`. Or it is `llama.cpp` and a form, or `stock` and a dtype.
Ratios are to the first.

    python scripts/side_by_side.py --release ../old off,release off auto auto,4bit llama.cpp,Q4_0
"""

import json
import os
import subprocess
import sys
import time
from collections import defaultdict
from pathlib import Path
from statistics import mean
from types import SimpleNamespace

from common import generate_settings, load_cases, parser, print_markdown
from transformers import AutoConfig, AutoTokenizer

SETTLE = 0.01  # seconds, for the last entrant's threads to stop spinning
LOADING = {"8bit": {"quantize": "8bit"}, "4bit": {"quantize": "4bit"}, "no-low-bit": {"low_bit_draft": False}}


class Entrant:
    def __init__(self, name, options):
        method, *words = name.split(",")
        model = next((word[1:] for word in words if word.startswith("@")), options.model)
        loading = {key: value for word in words for key, value in LOADING.get(word, {}).items()}
        job = {"method": method, "model": model, "loading": loading, "form": name.split(",")[-1]}
        env = os.environ | ({"PYTHONPATH": options.release} if "release" in words else {})
        command = [sys.executable, Path(__file__).with_name("entrant.py"), json.dumps(job)]
        self.process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, env=env)
        self.name, self.answers, self.load_seconds = name, [], 0.0

    def turn(self, message=None):
        time.sleep(SETTLE)
        print(json.dumps(message), file=self.process.stdin, flush=True)
        return json.loads(self.process.stdout.readline())

    def paces(self, cases):
        """Tokens a second after the first, by task."""
        sums = defaultdict(lambda: [0, 1e-9])
        for case, answer in zip(cases, self.answers, strict=True):
            sums[case.task][0] += len(answer["tokens"]) - 1
            sums[case.task][1] += answer["seconds"]
        return {task: tokens / seconds for task, (tokens, seconds) in sums.items()}


def race(entrants, ids, settings):
    messages, answers = dict.fromkeys(entrants, {"ids": ids, "settings": settings}), {}  # noqa: RUF024
    while len(answers) < len(entrants):
        for entrant in (entrant for entrant in entrants if entrant not in answers):
            if answer := entrant.turn(messages.pop(entrant, None)):
                answers[entrant] = answer
    return answers


def report(entrants, cases):
    first, rows = entrants[0], []
    base = first.paces(cases)
    for entrant in entrants:
        paces, answers = entrant.paces(cases), entrant.answers
        same = sum(ours["tokens"] == theirs["tokens"] for ours, theirs in zip(answers, first.answers, strict=True))
        a_round = sum(len(answer["tokens"]) for answer in answers) / sum(answer["rounds"] for answer in answers)
        speed = mean(paces.values()), mean(paces.values()) / mean(base.values()), *(paces[t] / base[t] for t in base)
        start = mean(answer["first"] for answer in answers), entrant.load_seconds, answers[-1]["peak"]
        rows.append((entrant.name, *speed, a_round, f"{same} of {len(cases)}", *start))
    ends = "tokens a round", "same text", "first token, s", "load, s", "peak, GB"
    print_markdown(("entrant", "tokens/s", "ratio", *base, *ends), rows)


options = parser(__doc__)
options.add_argument("entrants", nargs="+")
options.add_argument("--release", help="a folder that holds another version's `selfspec`")
options.add_argument("--temperature", type=float, default=0)
options.add_argument("--undraftable", action="store_true")
arguments = options.parse_args()
settings = generate_settings(arguments)

config, tokenizer = (kind.from_pretrained(arguments.model) for kind in (AutoConfig, AutoTokenizer))
cases = load_cases(SimpleNamespace(config=config, tokenizer=tokenizer, device="cpu"), arguments)
entrants = [Entrant(name, arguments) for name in arguments.entrants]
for entrant in entrants:
    entrant.turn()
for entrant in entrants:
    entrant.load_seconds = entrant.turn()["seconds"]
race(entrants, tokenizer("To warm up, count: 1, 2,").input_ids, settings | {"max_new_tokens": 8})
for case in cases:
    for entrant, answer in race(entrants, case.ids[0].tolist(), settings).items():
        entrant.answers.append(answer)
report(entrants, cases)
for entrant in entrants:
    entrant.process.communicate()
