"""An engine given a wrong export still writes the right text, so only these tests would notice."""

import json
import shlex
from unittest import mock

import gguf
import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file
from transformers import LlamaConfig
from transformers.models.llama.modeling_llama import LlamaRotaryEmbedding, apply_rotary_pos_emb

from selfspec.adapter.card import serving_commands
from selfspec.adapter.files import load_adapter
from selfspec.backends.choosing import choose_backend
from selfspec.decoding.tree import Tree
from selfspec.export.head import export_head
from selfspec.heads.drafting import HeadLoader
from selfspec.heads.eagle3_export import GGUF_NAMES
from tests import tiny

SHAPES = {
    "fc.weight": (32, 96),
    "midlayer.input_layernorm.weight": (32,),
    "midlayer.hidden_norm.weight": (32,),
    "midlayer.self_attn.q_proj.weight": (32, 64),
    "midlayer.self_attn.k_proj.weight": (16, 64),
    "midlayer.self_attn.v_proj.weight": (16, 64),
    "midlayer.self_attn.o_proj.weight": (32, 32),
    "midlayer.post_attention_layernorm.weight": (32,),
    "midlayer.mlp.gate_proj.weight": (256, 32),
    "midlayer.mlp.up_proj.weight": (256, 32),
    "midlayer.mlp.down_proj.weight": (32, 256),
    "norm.weight": (32,),
    "lm_head.weight": (200, 32),
    "d2t": (200,),
    "t2d": (260,),
}


@pytest.fixture(scope="module")
def folder(eagle3_folder, tmp_path_factory):
    export_head(output := tmp_path_factory.mktemp("export"), "eagle3", str(eagle3_folder), None)
    return output


def test_the_folders_tensors_and_config(folder, model_folder):
    tensors = load_file(folder / "model.safetensors")
    assert {name: tuple(tensor.shape) for name, tensor in tensors.items()} == SHAPES
    assert torch.equal(tensors["d2t"] + torch.arange(200), tensors["t2d"].nonzero()[:, 0])
    assert json.loads((folder / "config.json").read_text()) == {
        "architectures": ["LlamaForCausalLMEagle3"],
        "model_type": "llama",
        "dtype": "bfloat16",
        "num_hidden_layers": 1,
        "hidden_size": 32,
        "intermediate_size": 256,
        "hidden_act": "silu",
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "head_dim": 8,
        "rms_norm_eps": 1e-6,
        "rope_theta": 1e5,
        "max_position_embeddings": 512,
        "vocab_size": 260,
        "draft_vocab_size": 200,
        "tie_word_embeddings": False,
        "eagle_aux_hidden_state_layer_ids": [1, 2, 3],
        "eagle_config": {"use_aux_hidden_state": True, "eagle_aux_hidden_state_layer_ids": [0, 1, 2]},
    }
    card = (folder / "README.md").read_text()
    assert "vllm serve" in card and "sglang.launch_server" in card and str(model_folder) not in card
    assert "--dtype bfloat16" in card.partition("sglang.launch_server")[2].splitlines()[0]


def as_an_engine_drafts(folder, base, text, root):
    """The logits after each token from the root on, and their tokens: from the folder alone, with no cache."""
    config, weights = LlamaConfig.from_pretrained(folder), load_file(folder / "model.safetensors")

    def linear(name, x):
        return x @ weights[f"{name}.weight"].float().T

    def norm(name, x):
        return F.rms_norm(x, x.shape[-1:], weights[f"{name}.weight"].float(), config.rms_norm_eps)

    states = base(text[:, :root], output_hidden_states=True).hidden_states
    g = linear("fc", torch.cat([states[tap] for tap in config.eagle_aux_hidden_state_layer_ids], -1))
    for length in range(root, text.shape[1]):
        embeddings = base.get_input_embeddings()(text[:, 1 : length + 1])
        x = torch.cat([norm("midlayer.input_layernorm", embeddings), norm("midlayer.hidden_norm", g)], -1)
        q, k, v = (linear(f"midlayer.self_attn.{n}_proj", x).view(1, length, -1, 8).transpose(1, 2) for n in "qkv")
        q, k = apply_rotary_pos_emb(q, k, *LlamaRotaryEmbedding(config)(x, torch.arange(length)[None]))
        mixed = F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True).transpose(1, 2).flatten(2)
        r = (g + linear("midlayer.self_attn.o_proj", mixed))[:, -1:]
        x = norm("midlayer.post_attention_layernorm", r)
        inner = F.silu(linear("midlayer.mlp.gate_proj", x)) * linear("midlayer.mlp.up_proj", x)
        y = r + linear("midlayer.mlp.down_proj", inner)
        g = torch.cat([g, y], 1)
        yield linear("lm_head", norm("norm", y))[0, 0], weights["d2t"] + torch.arange(config.draft_vocab_size)


@torch.no_grad()
def test_the_folder_drafts_as_selfspec_does(folder, eagle3_folder):
    base, text, root = tiny.make_model(), tiny.prompts(12)["input_ids"], 9
    backend = choose_backend(base)
    heads = HeadLoader(backend, load_adapter(eagle3_folder).head_set).load([0])
    backend.prefill(text[:, :root].tolist(), [0], cache := backend.new_cache(1, 32, heads.taps))
    cache.reserve([root], 3)
    for depth, (logits, tokens) in enumerate(as_an_engine_drafts(folder, base, text, root)):
        (ours,) = heads.logits(Tree.of_chain(text[:, root : root + depth + 1]), cache, depth, root)
        theirs = torch.full((260,), torch.nan).index_copy(0, tokens, logits)[heads.vocabulary.tokens[:100]]
        torch.testing.assert_close(ours[0, 0, :100], theirs, atol=0.02, rtol=0.01)


def test_the_gguf_file_holds_the_same_head(cli, folder, eagle3_folder, tmp_path):
    status, _, said = cli("export", path := tmp_path / "head.gguf", "--model", eagle3_folder, "--format", "gguf")
    assert status == 0 and f"-md {path} --spec-type draft-eagle3" in said
    reader, expected = gguf.GGUFReader(path), load_file(folder / "model.safetensors")
    fields = {name: field.contents() for name, field in reader.fields.items()}
    assert (fields["general.architecture"], len(fields["tokenizer.ggml.tokens"])) == ("eagle3", 260)
    assert {name.removeprefix("eagle3."): value for name, value in fields.items() if name.startswith("eagle3.")} == {
        "block_count": 1,
        "context_length": 512,
        "vocab_size": 260,
        "embedding_length": 32,
        "feed_forward_length": 256,
        "attention.head_count": 4,
        "attention.head_count_kv": 2,
        "attention.key_length": 8,
        "attention.value_length": 8,
        "attention.layer_norm_rms_epsilon": pytest.approx(1e-6),
        "rope.dimension_count": 8,
        "rope.freq_base": 1e5,
        "target_layers": [1, 2, 3],
        "target_hidden_size": 32,
        "norm_before_residual": False,
        "norm_before_fc": False,
    }
    tensors = {tensor.name.removesuffix(".weight"): tensor for tensor in reader.tensors}
    layer = "attn_norm attn_norm_2 attn_q attn_k attn_v attn_output ffn_norm ffn_gate ffn_up ffn_down"
    assert list(tensors) == ["fc", *(f"blk.0.{name}" for name in layer.split()), "output_norm", "output", "d2t"]
    assert tensors["d2t"].data.tolist() == expected["t2d"].nonzero()[:, 0].tolist()
    paired = [8 * head + row for head in range(4) for row in (0, 4, 1, 5, 2, 6, 3, 7)]
    for ours, theirs in GGUF_NAMES.items():
        found = torch.tensor(gguf.dequantize(tensors[theirs].data, tensors[theirs].tensor_type))
        rows = paired[: len(found)] if theirs.endswith(("attn_q", "attn_k")) else slice(None)
        assert torch.equal(found, expected[f"{ours}.weight"][rows].float()), theirs


def test_a_whole_vocabulary_needs_no_map(eagle3_folder, tmp_path):
    with mock.patch("selfspec.heads.eagle3.Eagle3Head.export_width", 3):
        export_head(tmp_path, "eagle3", str(eagle3_folder), None)
    assert load_file(tmp_path / "model.safetensors").keys() == SHAPES.keys() - {"d2t", "t2d"}
    assert json.loads((tmp_path / "config.json").read_text())["draft_vocab_size"] == 260


@pytest.mark.parametrize("format", ["eagle3", "gguf"])
def test_refusals_leave_nothing_behind(cli, model_folder, adapter_folder, eagle3_folder, tmp_path, format):
    def refusal(*arguments):
        status, _, said = cli("export", tmp_path / "out", "--format", format, *arguments)
        assert status == 1
        return said

    assert "--head eagle3" in refusal("--model", adapter_folder)
    assert "is an exit head" in refusal("--model", model_folder, "--adapter", adapter_folder)
    assert "--head eagle3" in refusal("--model", model_folder)
    assert "--quantize" in refusal("--model", eagle3_folder, "--quantize", "4bit")
    with mock.patch("pathlib.Path.replace", side_effect=OSError("No space left on device")):
        assert "No space left" in refusal("--model", eagle3_folder)
    assert not list(tmp_path.iterdir())
    (tmp_path / "out").write_text("mine")
    assert "new f" in refusal("--model", eagle3_folder)
    assert (tmp_path / "out").read_text() == "mine"


@pytest.mark.parametrize(
    ("family", "unable", "doubts"),
    [("llama", [], 0), ("qwen2", ["llama.cpp"], 0), ("gemma3_text", ["vLLM", "llama.cpp"], 0), ("gpt2", [], 3)],
)
def test_an_engine_that_cannot_tap_the_family_is_named(eagle3_folder, family, unable, doubts):
    config = load_adapter(eagle3_folder).config
    config.base.fingerprint.architecture["model_type"] = family
    lines = serving_commands(config, "org/model", "--model head").splitlines()
    assert [line.split()[1] for line in lines if "cannot tap" in line] == unable
    assert sum("not known" in line for line in lines) == doubts


def test_a_path_stays_one_word(eagle3_folder):
    path = """Zoë's "heads" $HOME"""
    commands = serving_commands(load_adapter(eagle3_folder).config, "org/model", "--model head", {"eagle3": path})
    words = shlex.split(commands, comments=True)
    assert json.loads(words[words.index("--speculative-config") + 1])["model"] == path
    assert words[words.index("--speculative-draft-model-path") + 1] == path
