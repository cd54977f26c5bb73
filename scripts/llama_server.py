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
from selfspec.model import SelfSpecModel
from selfspec.runtime.timing import Timed, time_generation

TOLERANCE = 0.05


@contextlib.contextmanager
def serving(server: object, *flags: object) -> Iterator[str]:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    command = [server, "--host", "127.0.0.1", "--port", port, "--parallel", 1]
    command += ["--ctx-size", 4096, "--threads", torch.get_num_threads(), *flags]
    address = f"http://127.0.0.1:{port}"
    with (
        tempfile.TemporaryFile("w+", errors="replace") as log,
        subprocess.Popen(list(map(str, command)), stdout=log, stderr=log) as process,
    ):
        try:
            while not is_ready(address):
                if process.poll() is not None:
                    log.seek(0)
                    sys.exit(f"{log.read()[-2000:]}\nllama-server stopped. EAGLE-3 needs build 9686 or later.")
                time.sleep(0.2)
            yield address
        finally:
            process.terminate()


def ask(url: str, body: dict | None = None) -> dict:
    request = urllib.request.Request(url, body and json.dumps(body).encode(), {"Content-Type": "application/json"})
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request) as reply:
        return json.load(reply)


def is_ready(address: str) -> bool:
    with contextlib.suppress(OSError):
        return ask(f"{address}/health")["status"] == "ok"
    return False


def complete(address: str, ids: torch.Tensor, length: int) -> dict:
    greedy = {"n_predict": length, "temperature": 0, "cache_prompt": False, "return_tokens": True}
    return ask(f"{address}/completion", {"prompt": ids[0].tolist(), **greedy})


def total(replies: list[dict], name: str) -> float:
    return sum(reply["timings"].get(name, 0) for reply in replies)


def chains(model: SelfSpecModel, prompts: list[torch.Tensor], length: int, drafts: int) -> list[Timed]:
    """selfspec drafts as the engines do: one greedy chain of a fixed length, from the head alone."""
    chain = {"speculation": "speculative", "draft_length": drafts, "do_sample": False}
    return [time_generation(model.generate, ids, length, **chain) for ids in prompts]


def compare(
    server: object, target: object, flags: tuple, prompts: list[torch.Tensor], ours: list[Timed], length: int
) -> tuple[float, int]:
    """Returns how far the acceptance is from ours, and for how many prompts the text is the same."""
    with serving(server, "-m", target, *flags) as drafting, serving(server, "-m", target) as plain:
        # In turns, for a fair clock.
        pairs = [(complete(drafting, ids, length), complete(plain, ids, length)) for ids in prompts]
    theirs, unaided = map(list, zip(*pairs, strict=True))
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
    fast, slow = (1000 * total(some, "predicted_n") / total(some, "predicted_ms") for some in (theirs, unaided))
    gap = rates["llama-server"] / rates["selfspec"] - 1
    print(f"Acceptance differs by {gap:+.1%}. The engines wrote the same text for {same} of {len(prompts)} prompts.")
    print(f"llama-server: {fast:.1f} tokens/s with the head, {slow:.1f} without, {fast / slow:.2f}x.")
    return gap, same


def main() -> None:
    options = parser(__doc__, per_task=4)
    options.add_argument("server", help="the path of llama-server")
    options.add_argument("target", help="the head's base model as GGUF, from llama.cpp's convert_hf_to_gguf.py")
    options.add_argument("--drafts", type=int, default=3)
    arguments = options.parse_args()
    model = SelfSpecModel.from_pretrained(arguments.model, remember=False)
    length = arguments.max_new_tokens
    prompts = [case.ids for case in load_cases(model, arguments)]
    with tempfile.TemporaryDirectory() as scratch:
        export_head(head := Path(scratch, "head.gguf"), "gguf", arguments.model, None)
        flags = ("-md", head, "--spec-type", "draft-eagle3", "--spec-draft-n-max", arguments.drafts)
        ours = chains(model, prompts, length, arguments.drafts)
        gap, _ = compare(arguments.server, arguments.target, flags, prompts, ours, length)
    sys.exit(abs(gap) > TOLERANCE)


if __name__ == "__main__":
    main()
