"""Races entrants on the same prompts. Each has a process of its own, and they take turns every few tokens, so that a
machine's slow spells hit all alike. Ratios are to the first entrant.

With --context, a document comes before each question. Entrants that can keep its cache from one question to the next,
since prefilling would take most of the run. No entrant ever remembers an answer.

An entrant is a name and then any settings, joined by commas:

    off, auto, tree, ...     selfspec with that `speculation=`
      8bit, 4bit, no-low-bit, no-head   how it is loaded
      KEY=VALUE                another argument of `from_pretrained` or `generate`: adapter=my-head, draft_size=4
      checkout=FOLDER          the selfspec in another checkout
    stock,DTYPE              transformers' own `generate`
    llama.cpp,FORM           f16, bf16, Q8_0 or Q4_0, converted from the model; or a GGUF file's path
    model=NAME               for any of them: another model with the same tokenizer

    python scripts/side_by_side.py off auto auto,checkout=../old stock,float32 llama.cpp,Q4_0 --context 500 4000
"""

import contextlib
import json
import os
import subprocess
import sys
import time
from collections import defaultdict
from dataclasses import replace
from pathlib import Path
from statistics import mean
from types import SimpleNamespace

from common import load_cases, parser, print_markdown

from selfspec.chat.templates import ChatTemplate
from selfspec.loading.base import load_config, load_tokenizer

ROOT = Path(__file__).parents[1]
SETTLE = 0.01  # seconds, for the last entrant's threads to stop spinning
SHORTHANDS = {"8bit": "quantize=8bit", "4bit": "quantize=4bit", "no-low-bit": "low_bit_draft=false"}
SHORTHANDS["no-head"] = "adapter=false"
# No token occurs twice, and each is drawn nearly blind. Only the low-bit draft, which reads the noise, can guess them.
UNDRAFTABLE = {"do_sample": True, "temperature": 20.0, "top_k": 0, "no_repeat_ngram_size": 1}


class Entrant:
    def __init__(self, name, model, context):
        kind, *words = name.split(",")
        job = {"kind": kind, "form": None, "context": context, "settings": (settings := {"model": model})}
        for word in words:
            key, is_setting, value = SHORTHANDS.get(word, word).partition("=")
            if is_setting:
                settings[key] = parse(value)
            elif kind in ("stock", "llama.cpp"):
                job["form"] = word
            else:
                sys.exit(f"The entrant {name} has no setting {word!r}. See --help.")
        if not Path(checkout := settings.pop("checkout", ROOT), "selfspec").is_dir():
            sys.exit(f"There is no selfspec in {checkout}.")
        command = [sys.executable, Path(__file__).with_name("entrant.py"), json.dumps(job)]
        env = os.environ | {"PYTHONPATH": str(checkout)}
        self.process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, env=env)
        self.name = name
        self.load_seconds = 0.0

    def turn(self, message=None):
        time.sleep(SETTLE)
        print(json.dumps(message), file=self.process.stdin, flush=True)
        if not (line := self.process.stdout.readline()):
            sys.exit(f"The entrant {self.name} has stopped.")
        return json.loads(line)


def parse(value):
    with contextlib.suppress(ValueError):
        return json.loads(value)
    return value


def race(entrants, ids, settings):
    """Each entrant's answer to one prompt."""
    request = {"ids": ids, "settings": settings, "reuses": bool(arguments.context)}
    messages = dict.fromkeys(entrants, request)
    answers = {}
    while len(answers) < len(entrants):
        for entrant in (entrant for entrant in entrants if entrant not in answers):
            if answer := entrant.turn(messages.pop(entrant, None)):
                answers[entrant] = answer
    return answers


def summarize(entrants, cases, races):
    """A row for each entrant. Tasks count equally, and the first token is not part of the speed."""

    def paces(entrant):
        sums = defaultdict(lambda: [0, 1e-9])
        for case, answers in zip(cases, races, strict=True):
            sums[case.task][0] += answers[entrant]["decoded"]
            sums[case.task][1] += answers[entrant]["seconds"]
        return {task: tokens / seconds for task, (tokens, seconds) in sums.items() if tokens}

    base = paces(first := entrants[0])
    for entrant in entrants:
        own = paces(entrant)
        runs = [answers[entrant] for answers in races]
        same = sum(answers[entrant]["tokens"] == answers[first]["tokens"] for answers in races)
        yield {
            "entrant": entrant.name,
            "prompt tokens": round(mean(case.ids.numel() for case in cases)),
            "tokens/s": mean(own.values()),
            "ratio": mean(own.values()) / mean(base.values()),
            **{task: own.get(task, 0) / base[task] for task in base},
            "tokens a round": sum(len(run["tokens"]) for run in runs) / sum(run["rounds"] for run in runs),
            "same text": f"{same} of {len(races)}",
            "first token, s": mean(run["first"] for run in runs),
            "load, s": entrant.load_seconds,
            "peak, GB": runs[-1]["peak"],
        }


def lengthened(model, length):
    """The prompts, each with as much of a document before its question as brings it to about `length` tokens."""
    files = arguments.document or [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")), ROOT / "LICENSE"]
    document = model.tokenizer.encode("\n\n".join(file.read_text("utf-8") for file in files), verbose=False)
    if len(document) < length:
        sys.exit(f"The document has only {len(document):,} tokens. Give a longer one with --document.")

    def lengthen(prompt):
        *earlier, question = prompt.messages
        room = length - len(ChatTemplate(model.tokenizer).render(prompt.messages).tokens())
        text = model.tokenizer.decode(document[: max(room, 0)], skip_special_tokens=True)
        return replace(prompt, messages=(*earlier, question | {"content": f"{text}\n\n{question['content']}"}))

    return load_cases(model, arguments, lengthen)


options = parser(__doc__)
options.add_argument("entrants", nargs="+")
sampling = options.add_mutually_exclusive_group()
sampling.add_argument("--temperature", type=float, default=0)
sampling.add_argument("--undraftable", action="store_true", help="samples text that no drafter can guess")
options.add_argument("--context", type=int, nargs="+", help="a table for each of these lengths of prompt")
options.add_argument("--document", type=Path, nargs="+", help="what fills the context; by default our own docs")
options.add_argument("--batch", type=int, default=1, help="rows of each call, which all have the same prompt")
options.add_argument("--repeats", type=int, default=1, help="of each prompt")
options.add_argument("--busy", action="store_true", help="runs one busy process beside the race")
options.add_argument("--json", type=Path, help="also writes every row here, for plots.py")
arguments = options.parse_args()
if arguments.context and not arguments.prompts:  # which cannot be answered by copying
    arguments.prompts = str(Path(__file__).with_name("questions.jsonl"))
settings = {"do_sample": True, "temperature": arguments.temperature} if arguments.temperature else {"do_sample": False}
settings = (UNDRAFTABLE if arguments.undraftable else settings) | {"max_new_tokens": arguments.max_new_tokens}
if (settings["do_sample"] or arguments.batch > 1) and any(name.startswith("llama.cpp") for name in arguments.entrants):
    options.error("llama.cpp is timed greedy, on one row.")

model = SimpleNamespace(config=load_config(arguments.model), tokenizer=load_tokenizer(arguments.model), device="cpu")
tables = [lengthened(model, length) for length in arguments.context or ()] or [load_cases(model, arguments)]
context = max(case.ids.numel() for cases in tables for case in cases) + arguments.max_new_tokens
entrants = [Entrant(name, arguments.model, context) for name in arguments.entrants]
report = []
with contextlib.ExitStack() as processes:
    for entrant in entrants:
        processes.callback(entrant.process.kill)
        entrant.turn()
    for entrant in entrants:
        entrant.load_seconds = entrant.turn()["seconds"]
    race(entrants, [model.tokenizer.encode("To warm up, count: 1, 2,")], settings | {"max_new_tokens": 8})
    if arguments.busy:
        processes.callback(subprocess.Popen([sys.executable, "-c", "while True: pass"]).kill)
    for cases in (cases * arguments.repeats for cases in tables):
        races = [race(entrants, case.ids.tolist() * arguments.batch, settings) for case in cases]
        report += (rows := list(summarize(entrants, cases, races)))
        print_markdown(list(rows[0]), [row.values() for row in rows])
if arguments.json:
    arguments.json.write_text(json.dumps({"model": arguments.model, "rows": report}, indent=1) + "\n")
