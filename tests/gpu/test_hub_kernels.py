"""A model that its user loaded on a GPU, where transformers swaps in kernels from the Hub by default."""

from functools import partial
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from kernels import LayerRepository
from torch import nn
from transformers.integrations import hub_kernels

from selfspec.backends.eager.layers import with_clones
from selfspec.hf.changes import is_hooked
from selfspec.model import runtime_of
from tests import tiny
from tests.gpu.test_generating import NOTICE, same, wrap


class Norm(nn.Module):
    """Unlike the class's own, so that the logits tell which of the two ran."""

    def forward(self, hidden_states):
        return 1.5 * F.rms_norm(hidden_states, self.weight.shape, self.weight, self.variance_epsilon)


class Silu(nn.Module):
    def forward(self, x):
        return F.silu(x)


def kernelized(base):
    """By transformers and `kernels` themselves. Only the download is replaced."""

    def load(repository):
        if layer := {"LigerRMSNorm": Norm, "Silu": Silu}.get(repository.layer_name):
            return layer
        raise FileNotFoundError

    with (
        mock.patch.object(hub_kernels, "get_device_type", return_value="cuda"),
        mock.patch.object(LayerRepository, "load", load),
        mock.patch.multiple(torch.cuda, get_device_capability=lambda device: (9, 0), current_device=lambda: 0),
    ):
        base.set_use_kernels(True)
    assert base.model.norm.forward.__func__ is Norm.forward
    return base


def test_the_model_keeps_its_kernels_and_gets_graphs(device, caplog):
    base = kernelized(tiny.make_model().to(device))
    model = wrap(base)
    same(base, model, 4, 9, drafter="middling", tokens=8, output_logits=True)
    assert runtime_of(model).backend.recorder.is_on and NOTICE not in caplog.text


@pytest.mark.parametrize(
    "hook",
    [
        lambda norm: norm.register_forward_hook(lambda *_: None),
        lambda norm: setattr(norm, "forward", partial(norm.forward)),
    ],
    ids=["hook", "wrapper"],
)
def test_a_hook_on_top_of_a_kernel_still_counts(hook):
    norm = kernelized(tiny.make_model()).model.norm
    assert not is_hooked(norm)
    hook(norm)
    assert is_hooked(norm)


def test_a_kernel_reads_the_copy_that_it_is_called_on():
    norm = kernelized(tiny.make_model()).model.norm
    clone = with_clones(norm, lambda _: True, lambda clone: setattr(clone, "variance_epsilon", 3.0))
    x = torch.ones_like(norm.weight)
    torch.testing.assert_close(clone(x), norm(x) / 2)
