"""One entrant of side_by_side.py, which sends a line for each turn. It must run on every release."""

import json
import resource
import sys
import time

import torch
from transformers import AutoModelForCausalLM

from selfspec import SelfSpecModel

TURN = 16  # tokens


def answer(message):
    print(json.dumps(message), flush=True)


class Pausing:
    """A streamer whose clock runs only while it has the turn."""

    def __init__(self):
        self.count, self.first, self.seconds, self.resumed = -1, 0.0, 0.0, time.perf_counter()

    def put(self, _):
        self.count += 1
        if self.count < 1:  # the prompt
            return
        self.seconds += time.perf_counter() - self.resumed
        if self.count == 1:
            self.first, self.seconds = self.seconds, 0.0
        if self.count % TURN == 1:
            answer(None)
            sys.stdin.readline()
        self.resumed = time.perf_counter()

    def end(self):
        pass


def load_selfspec(job):
    model = SelfSpecModel.from_pretrained(job["model"], **job["loading"])

    def generate(ids, clock, settings):
        getattr(model, "forget", lambda: None)()
        torch.manual_seed(0)
        more = {"speculation": job["method"], "streamer": clock, "return_dict_in_generate": True}
        output = model.generate(torch.tensor([ids]), attention_mask=torch.ones(1, len(ids)).long(), **more, **settings)
        return output.sequences[0, len(ids) :].tolist(), output.stats.rounds

    return generate


def load_stock(job):
    model = AutoModelForCausalLM.from_pretrained(job["model"], dtype=job["form"])

    def generate(ids, clock, settings):
        torch.manual_seed(0)
        tokens = model.generate(torch.tensor([ids]), streamer=clock, **settings)[0, len(ids) :].tolist()
        return tokens, len(tokens)

    return generate


def load_llama_cpp(job):
    from selfspec.benchmarking.llama_cpp import open_llama_cpp

    (peer,) = open_llama_cpp(AutoModelForCausalLM.from_pretrained(job["model"]), 2048, [job["form"]]).values()

    def generate(ids, clock, settings):
        peer.forget()
        clock.put(ids)
        tokens = []
        while len(tokens) < settings["max_new_tokens"] and not (tokens and tokens[-1] in peer.stops):
            tokens.append(int(peer.read(tokens[-1:] or ids).argmax()))
            clock.put(tokens)
        return tokens, len(tokens)

    return generate


sys.stdin.readline()
answer("imported")
sys.stdin.readline()
job, start = json.loads(sys.argv[1]), time.perf_counter()
generate = {"llama.cpp": load_llama_cpp, "stock": load_stock}.get(job["method"], load_selfspec)(job)
answer({"seconds": time.perf_counter() - start})
while line := sys.stdin.readline():
    request, clock = json.loads(line), Pausing()
    tokens, rounds = generate(request["ids"], clock, request["settings"])
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (1e9 if sys.platform == "darwin" else 1e9 / 1024)
    answer({"tokens": tokens, "rounds": rounds, "first": clock.first, "seconds": clock.seconds, "peak": peak})
