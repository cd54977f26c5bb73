"""A mixture's experts, each packed on its own, so that a pass reads only those that its tokens chose."""

from typing import Any

import torch
from torch import Tensor, nn

from selfspec.backends.cpu.read_only import UNCHANGEABLE, ReadOnly
from selfspec.backends.cpu.rounding import Rounding
from selfspec.errors import SelfSpecError
from selfspec.hf.experts import has_common_experts, holds_stacked_experts, stack_names
from selfspec.hf.packed import ExpertMatrices, Matrix
from selfspec.utils.compat import apply_gate

LAYOUT = ("is_transposed", "has_gate", "has_bias", "has_post_expert_norm", "num_experts")  # which packing has read


class PackedExperts(ExpertMatrices):
    """Takes the place of a module that holds its experts' weights stacked, by transformers' common interface.

    An empty parameter stands for each stack, so that peft finds its targets. Whoever asks for one by its name, to
    wrap it or to change it, gets the stock module back. Its other attributes are those of the stock module.
    """

    def __init__(self, stock: Any, rounding: Rounding, bits: int | None) -> None:
        super().__init__()
        self.is_transposed = getattr(stock, "is_transposed", True)
        self.matrices = {}
        for name in stack_names(stock):
            weights = stock._parameters.pop(name)
            biases = stock._parameters.pop(_bias_name(name), None)
            weights = weights.mT if self.is_transposed else weights
            self.matrices[name] = [
                rounding.pack(weight, None if biases is None else biases[n], bits) for n, weight in enumerate(weights)
            ]
            for held in [name] if biases is None else [name, _bias_name(name)]:
                self._parameters[held] = nn.Parameter(torch.empty(0, dtype=torch.float32), requires_grad=False)
        self.stock = stock  # now without weights; it knows the activation
        self.train(stock.training)

    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        chosen, order = top_k_index.flatten().sort(stable=True)
        tokens = order // top_k_index.shape[1]
        outputs = self._run(hidden_states[tokens], chosen) * top_k_weights.flatten()[order, None]
        return outputs.new_zeros(hidden_states.shape).index_add_(0, tokens, outputs).to(hidden_states.dtype)

    def _run(self, inputs: Tensor, experts: Tensor) -> Tensor:
        """Takes each row through its expert. `experts` is sorted."""
        used, counts = (part.tolist() for part in experts.unique_consecutive(return_counts=True))

        def matmuls(matrices: list[Matrix], rows: Tensor) -> Tensor:
            pairs = zip(used, rows.split(counts), strict=True)
            if rows.requires_grad:
                return torch.cat([_Matmul.apply(some, matrices[expert]) for expert, some in pairs])
            return torch.cat([matrices[expert](some) for expert, some in pairs])

        up, down = self.matrices.values()
        inner = matmuls(up, inputs)
        return matmuls(down, self.activate(inner))

    def activate(self, inner: Tensor) -> Tensor:
        return apply_gate(self.stock, inner) if self.stock.has_gate else self.stock.act_fn(inner)

    @torch.inference_mode(False)  # later calls may be outside it
    def __getattr__(self, name: str) -> Any:
        if name not in vars(self).get("_parameters", ()):
            return getattr(self.stock, name) if self._is_stocks(name) else super().__getattr__(name)
        stacks = self._stacks()
        stock = self.stock
        hooks = {key: value for key, value in vars(self).items() if "hook" in key}
        self.__class__ = type(stock)
        self.__dict__ = vars(stock) | hooks
        self._parameters.update({key: nn.Parameter(stack, requires_grad=False) for key, stack in stacks.items()})
        return getattr(self, name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in self._parameters or (name in LAYOUT and "stock" in self._modules):
            raise SelfSpecError(UNCHANGEABLE)
        if self._is_stocks(name):
            setattr(self.stock, name, value)
        else:
            super().__setattr__(name, value)

    def _is_stocks(self, name: str) -> bool:
        stock = vars(self).get("_modules", {}).get("stock")
        is_own = name in vars(self) or hasattr(type(self), name)
        return stock is not None and not is_own and not name.startswith("__") and hasattr(stock, name)

    def _stacks(self) -> dict[str, Tensor]:
        """Returns copies of the weights, as the stock module held them."""
        stacks = {}
        for name, matrices in self.matrices.items():
            weights = torch.stack([matrix.dense().float() for matrix in matrices])
            stacks[name] = weights.mT.contiguous() if self.is_transposed else weights
            if matrices[0].bias is not None:
                stacks[_bias_name(name)] = torch.stack([matrix.bias for matrix in matrices])
        return stacks

    @torch.inference_mode(False)  # where a tensor would not count its changes
    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        destination.update({prefix + name: stack.as_subclass(ReadOnly) for name, stack in self._stacks().items()})

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *details: Any) -> None:
        if any(name.startswith(prefix) for name in state):
            raise SelfSpecError(UNCHANGEABLE)


class PackedLlama4Experts(PackedExperts):
    """Llama 4 gives every expert every token, and zeros for those that did not choose it."""

    def forward(self, hidden_states: Tensor) -> Tensor:  # type: ignore[override]
        rows = hidden_states.any(1).nonzero()[:, 0]
        if not len(rows):
            return hidden_states
        outputs = self._run(hidden_states[rows], rows // (len(hidden_states) // self.stock.num_experts))
        return outputs.new_zeros(hidden_states.shape).index_copy_(0, rows, outputs).to(hidden_states.dtype)

    def activate(self, inner: Tensor) -> Tensor:
        gate, up = inner.chunk(2, -1)
        return self.stock.act_fn(gate) * up


class _Matmul(torch.autograd.Function):
    """A head learns through its layer's frozen experts. Their weights are unpacked only for a moment."""

    @staticmethod
    def forward(context: Any, inputs: Tensor, matrix: Matrix) -> Tensor:
        context.matrix = matrix
        return matrix(inputs)

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[Tensor, None]:
        return gradients[0] @ context.matrix.dense().float(), None


def packed_type(module: nn.Module) -> type[PackedExperts] | None:
    """Returns what can take this module's place, if it holds stacked experts and no other weights."""
    if has_common_experts(module):
        return PackedExperts
    if type(module).__name__ == "Llama4TextExperts" and holds_stacked_experts(module):
        return PackedLlama4Experts
    return None


def _bias_name(weight: str) -> str:
    return weight.replace("proj", "proj_bias")
