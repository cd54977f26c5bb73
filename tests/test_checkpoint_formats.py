"""GGUF files, and checkpoints that are quantised already."""

import gguf
import pytest
import torch
from transformers import AutoModelForCausalLM, BitsAndBytesConfig

from selfspec import SelfSpecError, SelfSpecModel
from tests import tiny
from tests.harness import assert_same


@pytest.fixture(scope="module")
def gguf_file(tmp_path_factory):
    """Alone in its folder, as such files are published."""
    path, model = tmp_path_factory.mktemp("gguf") / "tiny.Q8_0.gguf", tiny.make_model(intermediate_size=64)
    writer, names = gguf.GGUFWriter(path, "llama"), gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, 4)
    sizes = {"block_count": 4, "context_length": 512, "embedding_length": 32, "feed_forward_length": 64}
    sizes |= {"head_count": 4, "head_count_kv": 2, "rope_dimension_count": 8, "vocab_size": tiny.VOCABULARY}
    ends = {"bos_token_id": tiny.BOS, "eos_token_id": tiny.EOS, "pad_token_id": tiny.PAD}
    tokens = tiny.make_tokenizer().convert_ids_to_tokens(range(tiny.VOCABULARY))
    tokens[-1] = tokens[0] + tokens[1]
    words = {"tokenizer_model": "gpt2", "token_list": tokens, "token_merges": [f"{tokens[0]} {tokens[1]}"] * 2}
    words |= {"token_types": [1] * 256 + [3, 3, 3, 1], "chat_template": tiny.TEMPLATE}
    for name, value in (sizes | ends | words | {"layer_norm_rms_eps": 1e-6, "name": "tiny", "file_type": 7}).items():
        getattr(writer, f"add_{name}")(value)
    for name, weight in model.state_dict().items():
        kind = gguf.GGMLQuantizationType.Q8_0 if weight.ndim == 2 else gguf.GGMLQuantizationType.F32
        writer.add_tensor(names.get_name(name, (".weight",)), gguf.quantize(weight.numpy(), kind), raw_dtype=kind)
    for step in (
        writer.write_header_to_file,
        writer.write_kv_data_to_file,
        writer.write_tensors_to_file,
        writer.close,
    ):
        step()
    return path


def test_a_gguf_file_gives_stocks_tokens(gguf_file):
    base = AutoModelForCausalLM.from_pretrained(gguf_file.parent, gguf_file=gguf_file.name, dtype=torch.float32)
    model = SelfSpecModel.from_pretrained(gguf_file.parent, gguf_file=gguf_file.name, device="cpu")
    assert assert_same(base, model, tiny.prompts(9), "middling", max_new_tokens=12, output_logits=True).stats.accepted
    assert model.tokenizer.decode(model.tokenizer.encode("ab", add_special_tokens=False)) == "ab"


@pytest.mark.slow
def test_a_head_is_trained_on_a_gguf_file_and_finds_it_again(gguf_file, tmp_path):
    base = AutoModelForCausalLM.from_pretrained(gguf_file.parent, gguf_file=gguf_file.name, dtype=torch.float32)
    model = SelfSpecModel.from_pretrained(tiny.train_adapter(gguf_file, tmp_path, tokens=600), device="cpu")
    assert assert_same(base, model, tiny.prompts(9), ours={"speculation": "tree"}, max_new_tokens=30).stats.accepted


def test_a_gguf_file_that_is_not_named_or_not_there(gguf_file):
    with pytest.raises(SelfSpecError, match=f"name it: .*{gguf_file.name}"):
        SelfSpecModel.from_pretrained(gguf_file.parent)
    with pytest.raises(SelfSpecError, match="There is no file"):
        SelfSpecModel.from_pretrained(gguf_file.parent, gguf_file="other.gguf")


@pytest.mark.parametrize("size", [0, 100, -200])
def test_a_gguf_file_that_was_cut_short(gguf_file, size, tmp_path):
    (tmp_path / "cut.gguf").write_bytes(gguf_file.read_bytes()[:size])
    with pytest.raises(SelfSpecError):
        SelfSpecModel.from_pretrained(tmp_path / "cut.gguf")


@pytest.mark.slow
def test_a_checkpoint_that_bitsandbytes_has_quantised(tmp_path):
    pytest.importorskip("bitsandbytes")
    plain = tiny.save_model(tmp_path / "plain", hidden_size=64, intermediate_size=128)
    settings = {"quantization_config": BitsAndBytesConfig(load_in_4bit=True), "device_map": "cpu"}
    AutoModelForCausalLM.from_pretrained(plain, **settings).save_pretrained(folder := tmp_path / "quantised")
    tiny.make_tokenizer().save_pretrained(folder)
    base = AutoModelForCausalLM.from_pretrained(folder)
    model = SelfSpecModel.from_pretrained(tiny.train_adapter(folder, tmp_path / "head", tokens=600), device="cpu")
    assert assert_same(base, model, tiny.prompts(9), ours={"speculation": "tree"}, max_new_tokens=30).stats.accepted
