"""Runs an exported EAGLE-3 head in llama-server, and compares its acceptance with selfspec's own greedy chain.

--model is the head. A wrong export still gives the right text, so only acceptance shows it.
Exits with 1 if the two differ by more than 5%.
"""

import contextlib
import json
import socket
import subprocess
import sys
import tempfile
import time
import urllib.request
from collections.abc import Iterator
from pathlib import Path

import torch
from common import load_cases, parser, print_markdown

from selfspec.export.head import export_head
from selfspec.generation.timing import time_generation
from selfspec.model import SelfSpecModel

TOLERANCE = 0.05

options = parser(__doc__, per_task=4)
options.add_argument("server", help="the path of llama-server")
options.add_argument("target", help="the head's base model as GGUF, from llama.cpp's convert_hf_to_gguf.py")
options.add_argument("--drafts", type=int, default=3)
arguments = options.parse_args()


@contextlib.contextmanager
def serving(log: Path, *flags: object) -> Iterator[str]:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    command = [arguments.server, "-m", arguments.target, "--host", "127.0.0.1", "--port", port, "--parallel", 1]
    command += ["--ctx-size", 4096, "--threads", torch.get_num_threads(), *flags]
    address = f"http://127.0.0.1:{port}"
    with log.open("w") as output, subprocess.Popen(list(map(str, command)), stdout=output, stderr=output) as server:
        try:
            while not is_ready(address):
                if server.poll() is not None:
                    sys.exit(f"{log.read_text()[-2000:]}\nllama-server stopped. EAGLE-3 needs build 9686 or later.")
                time.sleep(0.2)
            yield address
        finally:
            server.terminate()


def ask(url: str, body: dict | None = None) -> dict:
    request = urllib.request.Request(url, body and json.dumps(body).encode(), {"Content-Type": "application/json"})
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request) as reply:
        return json.load(reply)


def is_ready(address: str) -> bool:
    with contextlib.suppress(OSError):
        return ask(f"{address}/health")["status"] == "ok"
    return False


def complete(address: str, ids: torch.Tensor) -> dict:
    greedy = {"n_predict": arguments.max_new_tokens, "temperature": 0, "cache_prompt": False, "return_tokens": True}
    return ask(f"{address}/completion", {"prompt": ids[0].tolist(), **greedy})


def total(replies: list[dict], name: str) -> float:
    return sum(reply["timings"].get(name, 0) for reply in replies)


model = SelfSpecModel.from_pretrained(arguments.model, remember=False)
prompts = [case.ids for case in load_cases(model, arguments)]
with tempfile.TemporaryDirectory() as scratch:
    export_head(head := Path(scratch, "head.gguf"), "gguf", arguments.model, None)
    flags = ("-md", head, "--spec-type", "draft-eagle3", "--spec-draft-n-max", arguments.drafts)
    with serving(Path(scratch, "drafting.log"), *flags) as drafting, serving(Path(scratch, "plain.log")) as plain:
        pairs = [(complete(drafting, ids), complete(plain, ids)) for ids in prompts]  # in turns, for a fair clock
theirs, unaided = map(list, zip(*pairs, strict=True))
chain = {"speculation": "speculative", "draft_length": arguments.drafts, "do_sample": False}
ours = [time_generation(model.generate, ids, arguments.max_new_tokens, **chain) for ids in prompts]

counts = {
    "llama-server": [total(theirs, name) for name in ("predicted_n", "draft_n", "draft_n_accepted")],
    "selfspec": [sum(getattr(run.stats, name) for run in ours) for name in ("new_tokens", "drafted", "accepted")],
}
rates = {name: accepted / max(drafted, 1) for name, (_, drafted, accepted) in counts.items()}
print_markdown(
    ("engine", "tokens", "drafts accepted", "tokens a round"),
    [(name, new, f"{rates[name]:.1%}", new / (new - accepted)) for name, (new, _, accepted) in counts.items()],
)
same = sum(reply["tokens"] == run.tokens for reply, run in zip(theirs, ours, strict=True))
fast, slow = (1000 * total(replies, "predicted_n") / total(replies, "predicted_ms") for replies in (theirs, unaided))
gap = rates["llama-server"] / rates["selfspec"] - 1
print(f"Acceptance differs by {gap:+.1%}. The engines wrote the same text for {same} of {len(prompts)} prompts.")
print(f"llama-server: {fast:.1f} tokens/s with the head, {slow:.1f} without, {fast / slow:.2f}x.")
sys.exit(abs(gap) > TOLERANCE)
