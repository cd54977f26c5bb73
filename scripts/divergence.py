"""How far each quantised model is from the full float32 one, on that model's own greedy answers."""

import torch
from common import load_cases, parser, print_markdown
from torch import Tensor

from selfspec import SelfSpecModel
from selfspec.benchmarking.llama_cpp import LlamaCpp, check_installed, open_llama_cpp
from selfspec.benchmarking.variants import load_stock

options = parser(__doc__)
options.add_argument("--quantize", nargs="*", choices=["8bit", "4bit"], default=["8bit", "4bit"])
options.add_argument("--llama-cpp", action="store_true", help="adds its f16, Q8_0 and Q4_0")
arguments = options.parse_args()
if arguments.llama_cpp:
    check_installed()
torch.set_grad_enabled(False)


def own_texts() -> list[tuple[list[int], list[int]]]:
    """Prompts and their answers."""
    model = SelfSpecModel.from_pretrained(arguments.model, device="cpu", remember=False)
    prompts = [case.ids for case in load_cases(model, arguments)]
    call = {"max_new_tokens": arguments.max_new_tokens, "do_sample": False}
    return [(ids[0].tolist(), model.generate(ids, **call)[0, ids.numel() :].tolist()) for ids in prompts]


def by_forward(model: torch.nn.Module) -> Tensor:
    """The logits before each token of each answer."""
    return torch.cat(
        [model(torch.tensor([prompt + answer[:-1]]), logits_to_keep=len(answer)).logits[0] for prompt, answer in texts]
    )


def by_decoding(model: SelfSpecModel) -> Tensor:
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


def by_llama_cpp(peer: LlamaCpp) -> Tensor:
    logits = []
    for prompt, answer in texts:
        peer.forget()
        logits += [torch.tensor(peer.read(unread)) for unread in (prompt, *([token] for token in answer[:-1]))]
    return torch.stack(logits)


def compare(name: str, logits: Tensor) -> tuple[str, ...]:
    divergence = (exact.exp() * (exact - logits.float().log_softmax(-1))).sum(-1)
    agreement = (logits.argmax(-1) == exact.argmax(-1)).float().mean()
    return name, f"{divergence.mean():.5f}", f"{divergence.quantile(0.99):.4f}", f"{agreement:.1%}"


texts = own_texts()
full = load_stock(arguments.model, torch.float32, device="cpu")
exact = by_forward(full).log_softmax(-1)
peers = open_llama_cpp(full, max(len(prompt + answer) for prompt, answer in texts)) if arguments.llama_cpp else {}
del full
rows = [compare(name, by_llama_cpp(peers.pop(name))) for name in list(peers)]
for bits in arguments.quantize:
    logits = by_decoding(SelfSpecModel.from_pretrained(arguments.model, device="cpu", quantize=bits, remember=False))
    rows.append(compare(f'`quantize="{bits}"`', logits))

print(f"{arguments.model}: {len(exact):,} tokens of {len(texts)} answers.\n")
print_markdown(("", "mean KL, nats", "99th percentile", "same best token"), rows)
