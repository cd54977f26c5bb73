"""What the machine allows: memory bandwidth, and the memory that a variant needs."""

import multiprocessing
import sys
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import torch
from torch import nn

from selfspec.backends.cpu.packing import pack_matrix
from selfspec.bench.variants import load_stock
from selfspec.hf.packed import ExpertMatrices, matrices_of
from selfspec.model import SelfSpecModel
from selfspec.utils.machine import best_time

PROBE_SHAPE = (65536, 4096)  # 512 MB in 16 bits, far more than any cache
CHOSEN_EXPERTS = ("num_experts_per_tok", "num_experts_per_token", "top_k_experts", "moe_topk", "moe_top_k", "moe_k")


def read_bandwidth(device: torch.device) -> float:
    """Measures bytes a second, by the faster of a plain sum and our own one-row matmul."""
    weights = torch.ones(PROBE_SHAPE, dtype=torch.float16, device=device)
    readers: list[Callable[[], object]] = [weights.view(torch.float32).sum]
    matrix = pack_matrix(weights) if device.type == "cpu" else None
    if matrix:
        readers.append(lambda: matrix(torch.ones(1, PROBE_SHAPE[1])))
    return weights.nbytes / min(best_time(read, device) for read in readers * 5)


def streamed_bytes(model: Any) -> int:
    """Counts the weights that one plain step reads: of a mixture only the chosen experts, and no embedding."""
    config = model.config.get_text_config(decoder=True)
    settings = (
        getattr(part, name, None) for part in (config, getattr(config, "ffn_config", None)) for name in CHOSEN_EXPERTS
    )
    chosen = next((value for value in settings if isinstance(value, int)), None)
    return round(_bytes_read(nn.ModuleList([model.get_decoder(), model.get_output_embeddings()]), chosen))


def _bytes_read(module: nn.Module, chosen: int | None, name: str = "") -> float:
    if isinstance(module, nn.Embedding):
        return 0
    size = sum(matrix.bits * matrix.shape.numel() / 8 for matrix in matrices_of(module))
    size += sum(weight.nbytes for weight in module.parameters(recurse=False))
    size += sum(_bytes_read(child, chosen, key) for key, child in module.named_children())
    if not (chosen and name == "experts"):
        return size
    return size * min(1, chosen / max(1, _count_experts(module)))


def _count_experts(experts: nn.Module) -> int:
    """They may be packed, stacked in tensors, or a module each."""
    if isinstance(experts, ExpertMatrices):
        return len(next(iter(experts.matrices.values())))
    stacks = [weight for weight in experts.parameters(recurse=False) if weight.ndim == 3]
    return len(stacks[0]) if stacks else len(list(experts.children()))


def peak_memory(name: str, ids: list[int], new_tokens: int, stock: bool, **arguments: Any) -> int:
    """Measures a new process that loads the model and answers one prompt, in bytes. On CUDA it is the device's."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(_load_and_answer, name, ids, new_tokens, stock, arguments).result()


def _load_and_answer(name: str, ids: list[int], new_tokens: int, stock: bool, arguments: dict[str, Any]) -> int:
    if stock:
        model = load_stock(name, **arguments | {"dtype": torch.bfloat16})
    else:
        model = SelfSpecModel.from_pretrained(name, **arguments)
    prompt = torch.tensor([ids], device=model.device)
    model.generate(prompt, attention_mask=torch.ones_like(prompt), max_new_tokens=new_tokens, do_sample=False)
    return torch.cuda.max_memory_allocated() if model.device.type == "cuda" else peak_resident()


def peak_resident() -> int:
    if sys.platform == "linux":  # getrusage would count the parent's peak too
        return 1024 * int(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0])
    import psutil

    memory = psutil.Process().memory_info()
    return int(getattr(memory, "peak_wset", memory.rss))
