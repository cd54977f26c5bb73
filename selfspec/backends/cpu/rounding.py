"""Rounds a model's matrices to 4 or 8 bits. Those in 4 bits are calibrated, and all are kept for the next load.

Calibrating takes one pass over a built-in text. Each matrix is rounded when the pass reaches it, with its inputs at
hand, and the pass goes on through the rounded weights. So no activations are stored, and the pass is a fast one.
"""

import logging
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import PreTrainedModel

from selfspec.backends.cpu import views, weight_cache
from selfspec.backends.cpu.kernel.arena import Arena
from selfspec.backends.cpu.kernel.building import source_digest
from selfspec.backends.cpu.kernel.formats import GroupPanels, Panels, exact_panels
from selfspec.backends.cpu.kernel.interface import ENUMS, pointer, repeatably
from selfspec.backends.cpu.kernel.library import load_library
from selfspec.backends.cpu.kernel.matrices import KernelMatrix, narrowest, own_bias, pack
from selfspec.errors import SelfSpecError, first_line
from selfspec.hf.packed import Matrix, matrices_of
from selfspec.hf.sample import FAILURES
from selfspec.utils.logs import progress_bar, showing_time

logger = logging.getLogger(__name__)

TEXT = Path(__file__).with_name("calibration.txt")
ROWS = 8  # texts in the pass
LONGEST_ROW = 256
DOUBT = 400  # tokens of pure noise that join the inputs, so that the weights are not fitted to the text's accidents
FEW_TOKENS = 64  # fewer, as one of many experts gets, would not repay the time

GetTokenizer = Callable[[], Any]


class Job(NamedTuple):
    source: Tensor | Panels
    target: KernelMatrix

    def panels(self) -> Panels:
        source = self.source
        return exact_panels(self.target.library, narrowest(source)) if isinstance(source, Tensor) else source


class Rounding:
    """It hands out matrices whose weights are not there until `finish` has run."""

    def __init__(self) -> None:
        self.arena = Arena()
        self.pending: dict[Matrix, Job] = {}  # by the matrix that the model holds
        self._last: tuple[Tensor, Tensor] | None = None  # inputs and their feedback, which neighbours share
        self._bar: Any = None

    def pack(self, weight: Tensor, bias: Tensor | None, bits: int | None) -> Matrix | None:
        """Without `bits` the matrix is exact, and ready at once."""
        if not (bits and load_library()):
            return pack(weight, bias, self.arena)
        matrix = KernelMatrix(GroupPanels(load_library(), weight.shape, bits, self.arena), own_bias(bias))
        self.pending[matrix] = Job(weight.detach(), matrix)
        return matrix

    def copy(self, matrix: KernelMatrix) -> KernelMatrix:
        """Returns a copy in 4 bits, for drafts."""
        copy = KernelMatrix(GroupPanels(matrix.library, matrix.shape, 4, self.arena), matrix.bias, ENUMS.IN_ORDER)
        self.pending[matrix] = Job(matrix.panels, copy)
        return copy

    @torch.no_grad()
    def finish(self, model: PreTrainedModel | None = None, get_tokenizer: GetTokenizer | None = None) -> None:
        """Only a whole model with its tokenizer is calibrated and kept."""
        if not self.pending:
            return
        targets = [job.target.panels.data for job in self.pending.values()]
        key = self._key(model) if model and get_tokenizer and weight_cache.is_worth_keeping(targets) else None
        if key and weight_cache.read_into(key, targets):
            self.pending.clear()  # which frees their sources
            return
        with progress_bar("Rounding weights", len(targets)) as self._bar:
            is_as_keyed = bool(model and get_tokenizer and self._calibrate(model, get_tokenizer))
            for held in list(self.pending):
                self.round(held)
        if key and is_as_keyed:
            weight_cache.write(key, targets)

    @showing_time("Hashing weights")
    def _key(self, model: PreTrainedModel) -> str:
        """Digests all that the rounded weights depend on. LoRAs are off meanwhile, so a base's fine-tunes share it."""
        tensors: list[Tensor] = [weight for name, weight in model.named_parameters() if ".lora_" not in name]
        tensors += model.buffers()
        forms = []
        for held in dict.fromkeys(matrix for module in model.modules() for matrix in matrices_of(module)):
            assert isinstance(held, KernelMatrix)
            source, target = self.pending.get(held, (held.panels, held))
            tensors += [source] if isinstance(source, Tensor) else source.tensors
            tensors += [] if held.bias is None else [held.bias]
            forms.append((target.panels.format, target.panels.data.shape))
        recipe = source_digest(), TEXT.read_bytes(), Path(__file__).read_bytes()
        return weight_cache.key_of(tensors, forms, model.config.to_json_string(), recipe)

    def _calibrate(self, model: PreTrainedModel, get_tokenizer: GetTokenizer) -> bool:
        for held in [held for held, job in self.pending.items() if job.target.quantized_bits == 8]:
            self.round(held)  # these stray too little to gain
        if not self.pending:
            return True
        lm_heads = [matrix for part in model.get_output_embeddings().modules() for matrix in matrices_of(part)]
        layers = set(self.pending).difference(lm_heads)  # a tied LM head is the embedding too
        decoder = views.with_matrices(
            model.get_decoder(), lambda held: _StandIn(self, held) if held in layers else held
        )
        decoder = views.without_loras(decoder)  # last, since a later copy would keep calling this one's layers
        try:
            tokens = _sample(get_tokenizer(), model)
            with repeatably(), torch.autocast("cpu", enabled=False):  # one last bit would change many weights
                states = decoder(input_ids=tokens, use_cache=False)[0]
                for held in lm_heads:
                    if held in self.pending and held.shape[1] == states.shape[-1]:
                        self.round(held, states)
        except (SelfSpecError, ImportError, OSError, *FAILURES) as error:
            logger.warning("The 4-bit weights are not calibrated, and so stray further: %s", first_line(error))
            return False
        return True

    def round(self, held: Matrix, inputs: Tensor | None = None) -> None:
        job = self.pending.pop(held)
        assert isinstance(job.target.panels, GroupPanels)
        job.target.panels.fill(job.panels(), self._feedback(job.target.library, inputs))
        self._bar.update()

    def _feedback(self, library: Any, inputs: Tensor | None) -> Tensor | None:
        if inputs is None or inputs.shape[:-1].numel() < FEW_TOKENS:
            return None
        if not self._last or self._last[0] is not inputs:
            self._last = inputs, feedback_from(library, inputs)
        return self._last[1]


class _StandIn(Matrix):
    """It multiplies by the rounded weights, which its first inputs calibrate."""

    def __init__(self, rounding: Rounding, held: Matrix) -> None:
        self.rounding = rounding
        self.held = held
        self.shape = held.shape
        self.bias = held.bias
        self.rounded = rounding.pending[held].target.for_drafts()

    def __call__(self, x: Tensor) -> Tensor:
        if self.held in self.rounding.pending:
            self.rounding.round(self.held, x)
        return self.rounded(x)

    def dense(self) -> Tensor:
        """Some layers ask for their weights, mostly for the dtype."""
        job = self.rounding.pending.get(self.held)
        return (job.panels() if job else self.rounded).dense()


def feedback_from(library: Any, inputs: Tensor) -> Tensor:
    """Returns what quantize.h needs. Tokens count equally, or a text's first, which is huge, would count alone."""
    rows = F.normalize(inputs.float().flatten(0, -2)).nan_to_num_(0).contiguous()
    count, width = rows.shape
    mixed = rows.new_empty(-(-width // library.SUPERGROUP), count, library.SUPERGROUP)
    library.mix_rows(pointer(mixed, mixed.shape), pointer(rows, rows.shape), count, width)
    hessian = (mixed.mT @ mixed).double()
    diagonal = hessian.diagonal(dim1=1, dim2=2)
    diagonal += diagonal.amax(1, keepdim=True) * DOUBT / count + 1e-20
    factor = torch.linalg.cholesky(torch.cholesky_inverse(torch.linalg.cholesky(hessian)), upper=True)
    return (factor / factor.diagonal(dim1=1, dim2=2)[..., None]).float().contiguous()


def _sample(tokenizer: Any, model: PreTrainedModel) -> Tensor:
    """Returns the built-in text in rows that each start as the tokenizer starts a text."""
    config = model.config.get_text_config(decoder=True)
    start = [token for token in tokenizer.encode("") if token == tokenizer.bos_token_id][:1]
    tokens = tokenizer.encode(TEXT.read_text("utf-8"), add_special_tokens=False, verbose=False)
    tokens = [token for token in tokens if token < config.vocab_size]
    stride = len(tokens) // ROWS
    length = min(stride, LONGEST_ROW, (getattr(config, "max_position_embeddings", None) or stride) - len(start))
    return torch.tensor([start + tokens[row * stride :][:length] for row in range(ROWS)], device="cpu")
