import pytest

from selfspec.bench.limits import streamed_bytes
from selfspec.model import SelfSpecModel
from tests import tiny
from tests.shrinking import small_model


@pytest.mark.parametrize("family", ["qwen3_moe", "qwen2_moe", "mixtral", "gpt_oss", "granitemoe"])
def test_a_step_reads_only_the_chosen_experts(family):
    model = small_model(family)
    weights = {name: weight.nbytes for name, weight in model.named_parameters() if "embed_tokens" not in name}
    experts = sum(size for name, size in weights.items() if ".experts." in name)
    assert experts and streamed_bytes(model) == sum(weights.values()) - experts / 2  # two of four


def test_packed_experts_count_alike(tmp_path):
    packed = SelfSpecModel.from_pretrained(tiny.save_model(tmp_path, "qwen3_moe"), device="cpu")
    assert streamed_bytes(packed.base) == streamed_bytes(tiny.make_model("qwen3_moe"))
