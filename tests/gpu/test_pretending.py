"""With tensors that report `cuda`, the default path is the one taken, and no devices are mixed."""

import gc
from dataclasses import replace
from functools import partial
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch.torch_version import TorchVersion

from selfspec.adapter.files import load_adapter
from selfspec.backends.choosing import choose_backend
from selfspec.backends.cuda.graphs import Recorder
from selfspec.backends.eager.layers import visible
from selfspec.bench.random_models import untrained_head
from selfspec.decoding.decoder import Decoder
from selfspec.decoding.matching import DeviceMatching
from selfspec.decoding.recurrent import Scan
from selfspec.heads.kinds import HEADS
from selfspec.heads.learning.batches import Sample, collate
from selfspec.heads.learning.optimizer import Learned, Muon, orthogonalize
from selfspec.heads.learning.recipe import Recipe
from selfspec.hf import attention
from selfspec.hf.parts import ModelParts
from selfspec.model import SelfSpecModel, runtime_of
from selfspec.runtime.methods import METHODS
from selfspec.utils.machine import best_device
from tests import tiny
from tests.conftest import STEADY_COSTS
from tests.gpu.pretending import CUDA, MPS, pretend
from tests.gpu.rehearsing import BUILT_FOR
from tests.gpu.test_generating import LLAMA_31, NOTICE, QWEN_25, TREE
from tests.harness import run
from tests.shrinking import small_model

pytestmark = pytest.mark.filterwarnings("ignore:.*other weights")


@pytest.fixture(autouse=True)
def few_timings():
    with (
        mock.patch("selfspec.runtime.tuning.GPU_TRIAL", (200, 8)),
        mock.patch("selfspec.runtime.tuning.SLOW_PASS", 0),
    ):
        yield


def test_the_pretence_catches_a_mix():
    with pretend(torch.nn.Identity()), pytest.raises(AssertionError, match="mixes devices"):
        torch.ones(2, device=CUDA) + torch.ones(2)


@pytest.mark.slow
@pytest.mark.parametrize("place", [CUDA, MPS], ids=str)
def test_the_default_path_keeps_its_shapes_and_reads_the_device_once_a_round(adapter_folder, place, caplog):
    base = tiny.make_model()
    rounds = set()
    step = Decoder.step
    calls = [{"max_new_tokens": 10} | settings for settings in ({}, LLAMA_31, QWEN_25)]
    expected = [run(base, tiny.prompts(9), **call)[1:] for call in calls]

    def watched(decoder):
        reads = device.reads
        captures = device.captures
        step(decoder)
        # Checking a new graph reads the device too, and at a text's end stock's criteria fetch their stop tokens.
        if device.captures == captures and not any(decoder.text.finished):
            rounds.add((device.reads - reads, type(decoder.acceptor), decoder.cache.extent))

    with pretend(base, place) as device, mock.patch.object(Decoder, "step", watched):
        model = SelfSpecModel.from_model(base, adapter_folder)
        inputs = tiny.prompts(9, device=place)
        for ours in ({}, TREE):
            assert [run(model, inputs, **call, **ours)[1:] for call in calls] == expected
        assert model.generate(**inputs, max_new_tokens=2).device == place
    assert rounds == {(1, DeviceMatching, 256)}
    assert bool(device.captures) == (place == CUDA)
    assert NOTICE not in caplog.text
    assert gc.isenabled()


@pytest.mark.slow
def test_no_method_mixes_devices_and_compile_false_stays_eager(adapter_folder):
    base = tiny.make_model()
    call = {"max_new_tokens": 6, "repetition_penalty": 1.2}
    expected = run(base, tiny.prompts(4, 9), **call)[1]
    with pretend(base) as device:
        model = SelfSpecModel.from_model(base, adapter_folder, compile=False)
        for speculation in METHODS:
            assert run(model, tiny.prompts(4, 9, device=CUDA), speculation=speculation, **call)[1] == expected
            run(model, tiny.prompts(9, device=CUDA), speculation=speculation, max_new_tokens=4, **QWEN_25)
    assert not device.captures


@pytest.mark.slow
@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_the_prefix_cache_stays_on_the_device_and_serves_unlike_rows(family, caplog):
    """A batch is read in one pass, so a row that is nearly known runs on past the model's last position."""
    base = tiny.make_model(family, num_hidden_layers=2, max_position_embeddings=192)
    long = tiny.prompts(170)
    batch = tiny.prompts(175, 90, seed=1)
    batch["input_ids"][0, :170] = long["input_ids"]
    texts = [long, long, batch]
    call = {"max_new_tokens": 5}
    expected = [run(base, inputs, **call)[1] for inputs in texts]
    with pretend(base):
        model = SelfSpecModel.from_model(base, remember=True)
        outputs = [run(model, {name: part.to(CUDA) for name, part in inputs.items()}, **call) for inputs in texts]
        prefixes = runtime_of(model).caches.prefixes
        assert {tensor.device for block in prefixes._blocks for tensor in block.tensors} == {CUDA}
    assert [stream for _, stream, _ in outputs] == expected
    assert [output.stats.cached_tokens for output, *_ in outputs] == [0, 170, 170]
    assert prefixes.share == 10**8  # a tenth of the device's free memory
    assert NOTICE not in caplog.text


def shorten_chunks(backend):
    backend.traits = replace(backend.traits, prompt_chunk=8)


def test_a_prompt_is_causal_attention_with_no_mask_and_no_pass_may_use_cudnn():
    base = tiny.make_model(num_hidden_layers=1)
    seen = []
    attend = F.scaled_dot_product_attention
    expected = run(base, tiny.prompts(20), max_new_tokens=3)[1]

    def watched(query, key, value, attn_mask, **arguments):
        seen.append((hasattr(attn_mask, "seq_len_kv"), torch.backends.cuda.cudnn_sdp_enabled()))
        if seen[-1][0]:  # flash attention takes these two lengths in place of a mask
            tokens = attn_mask.seq_len_q
            slots = attn_mask.seq_len_kv
            attn_mask = torch.ones(tokens, slots, dtype=torch.bool, device=CUDA).tril(slots - tokens)
        return attend(query, key, value, attn_mask, **arguments)

    with pretend(base):
        model = SelfSpecModel.from_model(base, compile=False)
        shorten_chunks(runtime_of(model).backend)
        with (
            mock.patch("selfspec.hf.attention._suits_flash_attention", return_value=True),
            mock.patch("selfspec.runtime.runtime.measure_matching", return_value=(0, 0)),
            mock.patch("selfspec.hf.attention.F", mock.Mock(scaled_dot_product_attention=watched)),
        ):
            assert run(model, tiny.prompts(20, device=CUDA), speculation="off", max_new_tokens=3)[1] == expected
    assert seen == [(True, False)] * 3 + [(False, False)] * 2


@pytest.mark.parametrize(("family", "built"), [("llama", 0), ("doge", 3), ("gemma2", 6)])
def test_a_prompts_mask_is_built_only_for_a_layer_that_reads_it(family, built):
    """In three passes. Doge alters its mask, and Gemma 2 attends eagerly, with two kinds of layer."""
    base = tiny.make_model(family)
    text = tiny.prompts(20)["input_ids"]
    expected = base(text).logits[:, -1:]
    with pretend(base):
        backend = choose_backend(base)
        shorten_chunks(backend)
        with (
            mock.patch("selfspec.hf.attention._suits_flash_attention", return_value=True),
            mock.patch("selfspec.backends.eager.layers.visible", wraps=visible) as building,
            torch.no_grad(),
        ):
            found = backend.logits(backend.prefill(text.tolist(), [0], backend.new_cache(1, 20))).cpu()
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=0)
    assert building.call_count == built


@pytest.mark.parametrize("head", ["exit", "eagle3"])
def test_no_head_learns_with_cudnns_attention(head):
    base = tiny.make_model()
    seen = set()
    attend = F.scaled_dot_product_attention

    def watched(*arguments, **settings):
        seen.add(torch.backends.cuda.cudnn_sdp_enabled())
        return attend(*arguments, **settings)

    with pretend(base):
        parts = ModelParts(base)
        kind = HEADS[head]
        learner = kind(parts, kind.specs_to_train(Recipe(), parts, [])[0])
        learner.start_training(None)
        tokens = torch.arange(6)
        top = torch.zeros(6, 2)
        sample = Sample(tokens, torch.randn(5, 6, 32), torch.ones(5, 6), tokens, top, top, prompt_length=2)
        with mock.patch.object(F, "scaled_dot_product_attention", watched):
            list(learner.unroll(collate([sample], CUDA), steps=2))
    assert seen == {False}


@pytest.mark.parametrize("users", ["none", "ieee", "tf32"])
def test_whitening_uses_tensor_float_32_and_leaves_the_users_setting(users, request):
    seen = []
    matmul = torch.backends.cuda.matmul
    request.addfinalizer(partial(setattr, matmul, "fp32_precision", matmul.fp32_precision))
    matmul.fp32_precision = users

    def watched(*arguments):
        seen.append(matmul.fp32_precision)
        return orthogonalize(*arguments)

    with pretend(torch.nn.Identity()), mock.patch("selfspec.heads.learning.optimizer.orthogonalize", watched):
        matrices = [
            Learned(torch.eye(4, device=CUDA), 1.0, whitener) for whitener in (torch.eye(4, device=CUDA), None)
        ]
        Muon(matrices, torch.float32).step([torch.eye(4, device=CUDA)] * 2, 0.1)
    assert seen == ["tf32", users]


@pytest.mark.parametrize("nodes", [1, 2])
@pytest.mark.parametrize("beta", [None, 0.5], ids=["gated", "delta rule"])
def test_a_scan_over_single_nodes_needs_no_compiler(nodes, beta):
    """The pretence refuses the matmuls that torch would give to Triton."""
    parts = [torch.rand(1, 2, nodes, size) for size in (4, 4, 3, 1)]

    def scan(device, step):
        state = Scan(torch.ones(1, 2, 4, 3, device=device))
        outputs = []
        state.as_matrices = torch.Tensor.contiguous
        chain = torch.ones(1, nodes, nodes, dtype=torch.bool, device=device).tril()
        for start in range(0, nodes, step):
            inputs = [part[:, :, start : start + step].to(device) for part in parts]
            betas = beta and torch.full_like(inputs[3], beta)
            outputs.append(state.run(*inputs, betas, chain[:, start : start + step, : start + step]))
        state.commit(chain[:, -1])
        return torch.cat(outputs, 2).cpu(), state.value.cpu()

    with pretend(torch.nn.Identity()):
        found = scan(CUDA, 1)
    torch.testing.assert_close(found, scan("cpu", nodes))


@pytest.mark.parametrize(
    ("version", "has_ended", "releases"), [("2.11.0", False, 1), ("2.13.0", True, 0), ("2.14.0a0", False, 0)]
)
def test_a_failed_capture_releases_its_pool_unless_torch_will(version, has_ended, releases):
    graph = mock.Mock(**{"capture_end.side_effect": RuntimeError("the capture is void")})
    graph.pool.side_effect = None if has_ended else RuntimeError
    allocator = {"_cuda_endAllocateToPool": mock.Mock(side_effect=RuntimeError), "_cuda_releasePool": mock.Mock()}
    with (
        pretend(torch.nn.Identity()),
        mock.patch("torch.cuda.CUDAGraph", return_value=graph),
        mock.patch("torch.__version__", TorchVersion(version)),
        mock.patch.multiple(torch._C, **allocator, create=True),
        pytest.raises(RuntimeError, match="void"),
    ):
        Recorder(CUDA).record(lambda: None)
    assert [function.call_count for function in allocator.values()] == [releases, releases]


@pytest.mark.parametrize(
    ("capability", "built", "is_chosen"),
    [
        *((capability, BUILT_FOR, True) for capability in [(7, 5), (8, 9), (10, 3), (12, 1)]),
        *((capability, BUILT_FOR, False) for capability in [(6, 1), (7, 0), (11, 0)]),
        ((13, 0), ["sm_120", "compute_120"], True),
        ((7, 0), ["sm_120", "compute_120"], False),
        ((9, 0), ["sm_90a"], True),
        ((9, 4), ["gfx90a", "gfx942"], True),
    ],
)
def test_a_gpu_is_chosen_only_if_torch_has_code_for_it(capability, built, is_chosen):
    found = {"is_available": lambda: True, "current_device": lambda: 0, "get_arch_list": lambda: built}
    with pretend(torch.nn.Identity(), capability=capability), mock.patch.multiple(torch.cuda, **found):
        assert best_device().type == ("cuda" if is_chosen else "cpu")


@pytest.mark.slow
@pytest.mark.parametrize("family", ["qwen3_5_moe_text", "eagle3"])
def test_a_long_text_is_split_and_read_once_a_round_for_a_hybrid_mixture_and_eagle3(family, request, caplog):
    base = tiny.make_model() if family == "eagle3" else small_model(family)
    adapter = load_adapter(request.getfixturevalue("eagle3_folder")) if family == "eagle3" else untrained_head(base)
    call = {"max_new_tokens": 6, "eos_token_id": None}
    reads = set()
    step = Decoder.step
    expected = run(base, tiny.prompts(400), **call)[1]

    def watched(decoder):
        before = device.reads
        captures = device.captures
        step(decoder)
        if device.captures == captures and not any(decoder.text.finished):
            reads.add(device.reads - before)

    with (
        pretend(base) as device,
        mock.patch("selfspec.runtime.tuning.measure_costs", return_value=STEADY_COSTS),
        mock.patch.object(Decoder, "step", watched),
        mock.patch.object(attention, "_split_attention", wraps=attention._split_attention) as split,
    ):
        assert run(SelfSpecModel(base, adapter), tiny.prompts(400, device=CUDA), **call, **TREE)[1] == expected
    assert reads == {1} and device.captures and split.call_count > 1
    assert "cannot be" not in caplog.text
