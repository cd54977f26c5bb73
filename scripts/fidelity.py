"""How far rounding takes a model from the full one.

divergence   each quantised model against float32, on that model's own greedy answers
near-ties    how often half-precision output differs from stock's, and how close stock's two best tokens are there
"""

from pathlib import Path

import torch
from common import load_cases, parser, print_markdown
from torch import Tensor

from selfspec.bench.llama_cpp import LlamaCpp, check_installed, open_llama_cpp
from selfspec.bench.variants import SHORT_NAMES, load_stock
from selfspec.model import SelfSpecModel

Texts = list[tuple[list[int], list[int]]]  # prompts and their answers


def own_texts() -> Texts:
    model = SelfSpecModel.from_pretrained(arguments.model, device="cpu", remember=False)
    prompts = [case.ids for case in load_cases(model, arguments)]
    call = {"max_new_tokens": arguments.max_new_tokens, "do_sample": False}
    return [(ids[0].tolist(), model.generate(ids, **call)[0, ids.numel() :].tolist()) for ids in prompts]


def by_forward(model: torch.nn.Module, texts: Texts) -> Tensor:
    """The logits before each token of each answer."""
    return torch.cat(
        [model(torch.tensor([prompt + answer[:-1]]), logits_to_keep=len(answer)).logits[0] for prompt, answer in texts]
    )


def by_decoding(model: SelfSpecModel, texts: Texts) -> Tensor:
    """The same, a token at a time as `generate` computes them."""
    logits = []
    for prompt, answer in texts:
        logits += model.generate(
            ids := torch.tensor([prompt]),
            attention_mask=torch.ones_like(ids),
            prefix_allowed_tokens_fn=lambda _, seen, text=prompt + answer: [text[len(seen)]],
            max_new_tokens=len(answer),
            do_sample=False,
            speculation="off",
            output_logits=True,
            return_dict_in_generate=True,
        ).logits
    return torch.cat(logits)


def by_llama_cpp(peer: LlamaCpp, texts: Texts) -> Tensor:
    logits = []
    for prompt, answer in texts:
        peer.forget()
        logits += [torch.tensor(peer.read(unread)) for unread in (prompt, *([token] for token in answer[:-1]))]
    return torch.stack(logits)


def divergence() -> None:
    if arguments.llama_cpp or arguments.gguf:
        check_installed()
    texts = own_texts()
    full = load_stock(arguments.model, torch.float32, device="cpu")
    exact = by_forward(full, texts).log_softmax(-1)
    longest = max(len(prompt + answer) for prompt, answer in texts)
    peers = open_llama_cpp(full, longest) if arguments.llama_cpp else {}
    peers |= {file.name: LlamaCpp(file, longest, set()) for file in arguments.gguf}
    del full

    def compare(name: str, logits: Tensor) -> tuple[str, ...]:
        nats = (exact.exp() * (exact - logits.float().log_softmax(-1))).sum(-1)
        agreement = (logits.argmax(-1) == exact.argmax(-1)).float().mean()
        return name, f"{nats.mean():.5f}", f"{nats.quantile(0.99):.4f}", f"{agreement:.1%}"

    rows = [compare(name, by_llama_cpp(peers.pop(name), texts)) for name in list(peers)]
    for bits in arguments.quantize:
        model = SelfSpecModel.from_pretrained(arguments.model, device="cpu", quantize=bits, remember=False)
        rows.append(compare(f'`quantize="{bits}"`', by_decoding(model, texts)))
    print(f"{arguments.model}: {len(exact):,} tokens of {len(texts)} answers.\n")
    print_markdown(("", "mean KL, nats", "99th percentile", "same best token"), rows)


def near_ties() -> None:
    packed = SelfSpecModel.from_pretrained(arguments.model, remember=False)
    cases = load_cases(packed, arguments)
    rows = []
    call = {"max_new_tokens": arguments.max_new_tokens, "do_sample": False, "return_dict_in_generate": True}

    for dtype in (torch.bfloat16, torch.float16):
        base = load_stock(arguments.model, dtype)
        stock = [base.generate(case.ids, output_logits=True, **call) for case in cases]
        for name, model in (("from_model", SelfSpecModel.from_model(base)), ("from_pretrained", packed)):
            gaps = []
            compared = 0
            for case, theirs in zip(cases, stock, strict=True):
                ours = model.generate(case.ids, speculation="tree", draft_size=2, **call).sequences[
                    0, case.ids.numel() :
                ]
                for token, logits in zip(ours, theirs.logits, strict=False):
                    compared += 1
                    if token != logits.argmax():
                        unit = torch.finfo(dtype).eps * 2 ** logits.max().abs().log2().floor()
                        gaps.append(float((logits.max() - logits[0, token]) / unit))
                        break
            rows.append(
                (
                    f"{SHORT_NAMES[dtype]}, `{name}`",
                    f"{len(gaps)} of {len(cases)}",
                    compared,
                    round(max(gaps, default=0)),
                )
            )

    print_markdown(("", "answers that differ", "tokens compared", "largest gap, in last-place units"), rows)


MEASURES = {"divergence": divergence, "near-ties": near_ties}
options = parser(__doc__)
options.add_argument("measure", choices=MEASURES)
options.add_argument(
    "--quantize", nargs="*", choices=["8bit", "4bit"], default=["8bit", "4bit"], help="for divergence"
)
options.add_argument("--llama-cpp", action="store_true", help="adds the forms of `selfspec bench` to divergence")
options.add_argument("--gguf", type=Path, nargs="+", default=[], help="adds these files, run by llama.cpp")
arguments = options.parse_args()
with torch.no_grad():
    MEASURES[arguments.measure]()
