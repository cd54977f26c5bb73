import pytest
import torch

from selfspec.loading.samples import have_same_weights, stored_samples
from tests import tiny
from tests.fake_hub import read_all, serving


@pytest.mark.parametrize(("seed", "shard_size"), [(0, "20KB"), (1, "1GB")])
def test_a_model_on_the_hub_is_compared_with_no_weights_downloaded(seed, shard_size, model_folder, tmp_path):
    tiny.make_model(seed=seed).to(torch.float16).save_pretrained(tmp_path / "model", max_shard_size=shard_size)
    with serving(tmp_path / "cache") as hub:
        hub.add("acme/tiny", read_all(tmp_path / "model"))
        theirs = stored_samples("acme/tiny", {})
        assert stored_samples("acme/gone", {}) == {}
    assert have_same_weights(theirs, stored_samples(str(model_folder), {})) is (seed == 0)
    assert not list((tmp_path / "cache").rglob("*.safetensors"))


def test_an_equal_embedding_alone_proves_nothing(model_folder):
    samples = stored_samples(str(model_folder), {})
    embedding = {key: sample for key, sample in samples.items() if "embed" in key}
    assert len(embedding) == 1 and have_same_weights(samples, embedding) is None
