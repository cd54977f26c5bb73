"""One entrant of side_by_side.py, which sends a line for each turn.

It may run on another checkout of selfspec, so it needs only that one's public names, unless it keeps a context.
"""

import inspect
import json
import operator
import resource
import sys
import time
from itertools import takewhile
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM

from selfspec import SelfSpecModel

TURN = 16  # tokens


def answer(message):
    print(json.dumps(message), flush=True)


class Pausing:
    """A streamer whose clock runs only while it has the turn."""

    def __init__(self):
        self.count = -1
        self.first = 0.0
        self.seconds = 0.0
        self.resumed = time.perf_counter()

    def put(self, _):
        self.count += 1
        if self.count < 1:  # the prompt
            return
        self.seconds += time.perf_counter() - self.resumed
        if self.count == 1:
            self.first = self.seconds
            self.seconds = 0.0
        if self.count % TURN == 1:
            answer(None)
            sys.stdin.readline()
        self.resumed = time.perf_counter()

    def end(self):
        pass


def call(model, ids, clock, settings):
    """The first row's new tokens, and the rounds that they took."""
    torch.manual_seed(0)
    ids = torch.tensor(ids, device=model.device)
    more = {"attention_mask": torch.ones_like(ids), "streamer": clock, "return_dict_in_generate": True}
    output = model.generate(ids, **more, **settings)
    tokens = output.sequences[0, ids.shape[1] :].tolist()
    return tokens, output.stats.rounds if hasattr(output, "stats") else len(tokens)


def load_selfspec(name, job, extra):
    for_loading = {*inspect.signature(SelfSpecModel.from_pretrained).parameters, "dtype", "device"}
    loading = {key: extra.pop(key) for key in for_loading & extra.keys()}
    model = SelfSpecModel.from_pretrained(name, **loading)

    def generate(ids, clock, settings, reuses):
        if reuses:
            memory = model._runtime.memory
            salted = type(memory.scope_of([0]))(salts={sys.maxsize: None})
            memory.scope_of = lambda prompt: salted  # any salt hides earlier answers, and this one no prompt
        else:
            model.forget()
        return call(model, ids, clock, settings | extra | {"speculation": job["kind"]})

    return generate


def load_stock(name, job, extra):
    model = AutoModelForCausalLM.from_pretrained(name, dtype=job["form"] or "auto")
    return lambda ids, clock, settings, reuses: call(model, ids, clock, settings | extra)


def load_llama_cpp(name, job, extra):
    from selfspec.bench.llama_cpp import LlamaCpp, open_llama_cpp
    from selfspec.hf.parts import stop_tokens

    model = AutoModelForCausalLM.from_pretrained(name)
    form = job["form"] or "bf16"
    if Path(form).is_file():
        peer = LlamaCpp(Path(form), job["context"], stop_tokens(model))
    else:
        (peer,) = open_llama_cpp(model, job["context"], [form]).values()

    last_prompt = []

    def generate(ids, clock, settings, reuses):
        same = takewhile(bool, map(operator.eq, last_prompt, ids[0][:-1]))
        peer.forget(kept := sum(same) if reuses else 0)
        clock.put(ids)
        tokens = []
        last_prompt[:] = ids[0]
        while len(tokens) < settings["max_new_tokens"] and not (tokens and tokens[-1] in peer.stops):
            tokens.append(int(peer.read(tokens[-1:] or ids[0][kept:]).argmax()))
            clock.put(tokens)
        return tokens, len(tokens)

    return generate


sys.stdin.readline()
answer("imported")
sys.stdin.readline()
job = json.loads(sys.argv[1])
start = time.perf_counter()
load = {"llama.cpp": load_llama_cpp, "stock": load_stock}.get(job["kind"], load_selfspec)
generate = load(job["settings"].pop("model"), job, job["settings"])
answer({"seconds": time.perf_counter() - start})
while line := sys.stdin.readline():
    request = json.loads(line)
    clock = Pausing()
    tokens, rounds = generate(request["ids"], clock, request["settings"], request["reuses"])
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (1e9 if sys.platform == "darwin" else 1e9 / 1024)
    times = {"first": clock.first, "seconds": clock.seconds, "decoded": (len(tokens) - 1) * len(request["ids"])}
    answer({"tokens": tokens, "rounds": rounds, "peak": peak} | times)
