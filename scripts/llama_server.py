"""Runs a head in llama-server, and compares its acceptance with selfspec's own greedy chain.

--model is an EAGLE-3 adapter, which is exported. With --published it is the model, and the head is one in another
program's layout. A wrong export or a misread head still gives the right text, so only acceptance shows it.
Exits with 1 if the two differ by more than 5%.
"""

import sys
import tempfile
from contextlib import AbstractContextManager
from pathlib import Path

import torch
from common import load_cases, parser, print_markdown
from openai import OpenAI
from server_process import Server, running

from selfspec.export.head import export_head
from selfspec.model import SelfSpecModel
from selfspec.runtime.timing import Timed, time_generation

TOLERANCE = 0.05


def serving(server: object, *flags: object) -> AbstractContextManager[Server]:
    command = [server, "--parallel", 1, "--ctx-size", 4096, "--threads", torch.get_num_threads(), *flags]
    return running(command, advice="EAGLE-3 needs build 9686 or later.")


def complete(client: OpenAI, ids: torch.Tensor, length: int) -> dict:
    """Asks llama-server's own route, which reports its drafts."""
    greedy = {"n_predict": length, "temperature": 0, "cache_prompt": False, "return_tokens": True}
    url = str(client.base_url.join("/completion"))
    return client.post(url, body={"prompt": ids[0].tolist(), **greedy}, cast_to=object)


def total(replies: list[dict], name: str) -> float:
    return sum(reply["timings"].get(name, 0) for reply in replies)


def tokens_per_second(replies: list[dict]) -> float:
    return 1000 * total(replies, "predicted_n") / total(replies, "predicted_ms")


def chains(model: SelfSpecModel, prompts: list[torch.Tensor], length: int, drafts: int) -> list[Timed]:
    """selfspec drafts as the engines do: one greedy chain of a fixed length, from the head alone."""
    chain = {"speculation": "speculative", "draft_length": drafts, "do_sample": False}
    return [time_generation(model.generate, ids, length, **chain) for ids in prompts]


def compare(
    server: object, target: object, flags: tuple, prompts: list[torch.Tensor], ours: list[Timed], length: int
) -> tuple[float, int]:
    """Returns how far the acceptance is from ours, and for how many prompts the text is the same."""
    with serving(server, "-m", target, *flags) as (drafting, _), serving(server, "-m", target) as (plain, _):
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
    fast = tokens_per_second(theirs)
    slow = tokens_per_second(unaided)
    gap = rates["llama-server"] / rates["selfspec"] - 1
    print(f"Acceptance differs by {gap:+.1%}. The engines wrote the same text for {same} of {len(prompts)} prompts.")
    print(f"llama-server: {fast:.1f} tokens/s with the head, {slow:.1f} without, {fast / slow:.2f}x.")
    return gap, same


def main() -> None:
    options = parser(__doc__, per_task=4)
    options.add_argument("server", help="the path of llama-server")
    options.add_argument("target", help="the head's base model as GGUF, from llama.cpp's convert_hf_to_gguf.py")
    options.add_argument("--drafts", type=int, default=3)
    options.add_argument("--published", nargs=2, metavar=("HEAD", "GGUF"), help="its folder, and that converted")
    options.add_argument("--kind", choices=["eagle3", "dflash", "dspark"], default="eagle3")
    arguments = options.parse_args()
    published, converted = arguments.published or (None, None)
    model = SelfSpecModel.from_pretrained(arguments.model, published, remember=False)
    length = arguments.max_new_tokens
    prompts = [case.ids for case in load_cases(model, arguments)]
    with tempfile.TemporaryDirectory() as scratch:
        head = converted or Path(scratch, "head.gguf")
        if not published:
            export_head(head, "gguf", arguments.model, None)
        flags = ("-md", head, "--spec-type", f"draft-{arguments.kind}", "--spec-draft-n-max", arguments.drafts)
        ours = chains(model, prompts, length, arguments.drafts)
        gap, _ = compare(arguments.server, arguments.target, flags, prompts, ours, length)
    sys.exit(abs(gap) > TOLERANCE)


if __name__ == "__main__":
    main()
