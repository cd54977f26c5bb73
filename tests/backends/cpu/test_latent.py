"""On the packed path, a round of latent attention expands no cached token, and gives stock's logits."""

from unittest import mock

import pytest
import torch

from selfspec.backends.cpu import latent
from selfspec.model import SelfSpecModel
from tests import tiny
from tests.harness import assert_same
from tests.shrinking import save_small

SLOW = [pytest.param(family, marks=pytest.mark.slow) for family in latent.FAMILIES if family != "deepseek_v3"]


@pytest.mark.parametrize("family", ["deepseek_v3", *SLOW])
def test_only_a_long_prompt_is_expanded(family, tmp_path):
    stock = save_small(tmp_path, family, torch.bfloat16).float()
    model = SelfSpecModel.from_pretrained(tmp_path, device="cpu", remember=False)
    inputs = tiny.prompts(latent.FEW_QUERIES + 9, 5)
    with (
        mock.patch.object(latent, "grouped_attention", wraps=latent.grouped_attention) as expanded,
        mock.patch.object(latent, "_by_head", wraps=latent._by_head) as absorbed,
    ):
        assert_same(stock, model, inputs, max_new_tokens=8, output_logits=True)
    assert absorbed.called
    assert {call.args[1].shape[2] for call in expanded.call_args_list} == {latent.FEW_QUERIES + 9}
