"""The default path against stock `generate`: replayed graphs, and matching on the device."""

import random
import threading
import warnings
from unittest import mock

import pytest
import torch
from peft import LoraConfig, get_peft_model
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import AutoModelForCausalLM

from selfspec.bench.random_models import untrained_head
from selfspec.decoding.decoder import Decoder
from selfspec.decoding.tree import Tree
from selfspec.drafting.costs import Plan
from selfspec.drafting.planner import Planner
from selfspec.model import SelfSpecModel
from selfspec.runtime.leases import CacheKind
from selfspec.runtime.methods import METHODS
from selfspec.runtime.runtime import Runtime
from tests import replay, tiny
from tests.harness import assert_same
from tests.shrinking import small_model

LLAMA_31 = {"do_sample": True, "temperature": 0.6, "top_p": 0.9}
QWEN_25 = {"do_sample": True, "temperature": 0.7, "top_p": 0.8, "top_k": 20, "repetition_penalty": 1.1}
SETTINGS = [
    {},
    {"repetition_penalty": 1.3},
    LLAMA_31,
    QWEN_25,
    {"do_sample": True, "top_k": None, "min_p": 0.1, "top_p": 0.95},
]
TREE = {"speculation": "tree"}
NOTICE = "CUDA graphs cannot be used"


@pytest.fixture
def base(model_folder, device):
    return AutoModelForCausalLM.from_pretrained(model_folder).to(device)


def wrap(base, adapter=None):
    return SelfSpecModel.from_model(base, adapter) if base.device.type == "cuda" else replay.wrap(base, adapter)


@pytest.fixture
def model(base, adapter_folder):
    return wrap(base, adapter_folder)


def same(base, model, *lengths, seed=0, tokens=30, **arguments):
    inputs = tiny.prompts(*lengths, seed=seed, device=base.device)
    return assert_same(base, model, inputs, max_new_tokens=tokens, **arguments)


def idle_caches(model):
    return [lease.cache for lease in model._runtime.caches._idle]


def watch_captures(model):
    recorder = model._runtime.backend.recorder
    return mock.patch.object(recorder, "record", side_effect=recorder.record)


def test_every_method_equals_stock(base, model, caplog):
    for speculation in METHODS:
        stats = same(base, model, 3, 11, ours={"speculation": speculation}).stats
        assert stats.accepted or speculation in ("off", "auto")
    for speculation in list(METHODS)[3:]:
        inputs = tiny.prompts(9, device=base.device)
        assert (
            model.generate(**inputs, speculation=speculation, min_new_tokens=9, max_new_tokens=9, **QWEN_25).numel()
            == 18
        )
    assert NOTICE not in caplog.text


@pytest.mark.slow
def test_replays_give_stocks_tokens_over_many_prompts(base, model, caplog):
    rng = random.Random(0)
    for seed in range(30):
        settings = rng.choice(SETTINGS)
        ours = {"speculation": rng.choice(["auto", "tree", "off"])}
        rows = 1 if settings.get("do_sample") else rng.choice([1, 1, 3])
        lengths = [rng.choice([1, 5, 60, 240, 370]) + rng.randrange(9) for _ in range(rows)]
        same(base, model, *lengths, seed=seed, ours=ours, eos_token_id=[258, rng.randrange(256)], **settings)
    assert all(cache.graphs._graphs for cache in idle_caches(model))
    assert NOTICE not in caplog.text


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*other weights")
def test_a_text_may_outgrow_the_kept_cache(adapter_folder, device, caplog):
    base = tiny.make_model(max_position_embeddings=4096).to(device)
    model = wrap(base, adapter_folder)
    with mock.patch("selfspec.backends.cuda.cache.USUAL_SLOTS", 1), mock.patch("selfspec.runtime.sequence.GROWTH", 1):
        for length in (235, 2100, 9):
            same(base, model, length, ours=TREE, eos_token_id=None)
    assert NOTICE not in caplog.text


@pytest.mark.slow
@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_every_family_gives_stocks_tokens(family, device, caplog):
    base = tiny.make_model(family).to(device)
    model = wrap(base)
    same(base, model, 12, drafter="middling", tokens=16)
    assert NOTICE not in caplog.text


@pytest.mark.slow
@pytest.mark.parametrize("settings", [{}, LLAMA_31, QWEN_25])
def test_after_warm_up_a_round_is_few_calls_and_an_unseen_prompt_captures_nothing(base, model, settings):
    class Calls(TorchDispatchMode):
        count = 0

        def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
            self.count += 1
            return operator(*args, **kwargs or {})

    counts = []
    run_round = Decoder.step

    def counted(decoder):
        with Calls() as calls:
            run_round(decoder)
        counts.append(calls.count)

    def generate(length, **ours):
        inputs = tiny.prompts(length, seed=length, device=base.device)
        return model.generate(**inputs, max_new_tokens=60, eos_token_id=None, **settings, **ours)

    def plain(planner, *arguments, plan=Planner.plan):
        plan(planner, *arguments)
        return Plan()

    methods = [{}, {"speculation": "off"}, {"speculation": "tree", "draft_length": 4, "draft_size": 31}]
    for ours in methods:
        generate(20, **ours)
    with mock.patch.object(Planner, "plan", plain):  # the other round of `auto`
        generate(20)
    with watch_captures(model) as record, mock.patch.object(Decoder, "step", counted):
        for ours in methods:
            generate(47, **ours)
    assert not record.called
    assert max(counts) <= 70  # the first round of a call also fills the draft vocabulary


@pytest.mark.gpu
@pytest.mark.parametrize("settings", [{}, LLAMA_31, QWEN_25])
def test_a_round_waits_for_the_device_once(model_folder, adapter_folder, settings):
    model = SelfSpecModel.from_pretrained(adapter_folder)
    counts = []
    call = tiny.prompts(9, device="cuda") | settings | TREE | {"return_dict_in_generate": True, "eos_token_id": None}
    for length in (20, 20, 60):
        with warnings.catch_warnings(record=True) as waits:
            warnings.simplefilter("always")
            torch.cuda.set_sync_debug_mode("warn")
            output = model.generate(**call, max_new_tokens=length)
            torch.cuda.set_sync_debug_mode("default")
        counts.append(len(waits) - output.stats.rounds)
    assert counts[1] == counts[2]


def test_a_replay_that_differs_is_dropped_with_one_notice(base, model, caplog):
    with mock.patch.object(model._runtime.backend.recorder, "record", return_value=lambda: None):
        for settings in ({}, QWEN_25):
            assert same(base, model, 9, ours=TREE, **settings).stats.accepted
    assert caplog.text.count(NOTICE) == caplog.text.count("a replay differs") == 1


def test_a_failed_capture_gives_one_notice_and_harms_nothing(base, adapter_folder, caplog):
    class Reading(torch.nn.Linear):
        def forward(self, x):
            return super().forward(x) + 0 * float(x.sum())

    mlp = base.model.layers[2].mlp
    mlp.up_proj.__class__ = Reading
    model = wrap(base, adapter_folder)
    for settings in ({}, QWEN_25):
        same(base, model, 9, ours=TREE, **settings)
    assert caplog.text.count(NOTICE) == 1
    graphs = idle_caches(model)[-1].graphs._graphs
    assert {key[0].__name__ for key, graph in graphs.items() if graph} >= {"draft_likely", "match"}
    mlp.up_proj.__class__ = torch.nn.Linear
    same(base, wrap(base, adapter_folder), 9, ours=TREE, **QWEN_25)
    assert caplog.text.count(NOTICE) == 1
    if base.device.type == "cuda":
        torch.empty(1 << 30, dtype=torch.uint8, device="cuda")
        held = torch.cuda.memory_reserved()
        torch.cuda.empty_cache()
        assert torch.cuda.memory_reserved() <= held - (1 << 30)


@pytest.mark.slow
def test_graphs_follow_changes_to_the_base(base, model):
    def check():
        tokens = same(base, model, 9, tokens=12, ours=TREE).sequences.tolist()
        assert tokens != seen[-1]
        seen.append(tokens)

    seen = [None]
    layer = base.model.layers[1]
    check()
    layer.mlp.up_proj.weight.data = -layer.mlp.up_proj.weight.data
    check()
    layer.mlp.down_proj.weight.data.mul_(-2)
    check()
    tuned = get_peft_model(base, LoraConfig(target_modules="all-linear", init_lora_weights=False)).eval()
    check()
    with tuned.disable_adapter():
        check()
    check()
    scale = [3.0]
    hook = layer.register_forward_hook(lambda module, inputs, output: output.roll(1, -1) * scale[0])
    check()
    scale[0] = -3.0
    check()
    hook.remove()
    check()
    assert base.device.type == "cpu" or model._runtime.backend.recorder.is_on  # a CPU has no graphs to go back to


def test_calls_may_differ_in_thread_and_in_autograd_mode(base, model, caplog):
    with torch.inference_mode():
        expected = same(base, model, 9, ours=TREE).sequences
    outputs = []
    inputs = tiny.prompts(9, device=base.device) | {"max_new_tokens": 30}
    methods = ("tree", "auto", "off")
    threads = [
        threading.Thread(target=lambda s=s: outputs.append(model.generate(**inputs, speculation=s))) for s in methods
    ]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert [output.tolist() for output in outputs] == [expected.tolist()] * 3
    assert NOTICE not in caplog.text


def test_results_outlast_the_next_call(base, model):
    output = same(base, model, 9, ours=TREE, output_logits=True, output_scores=True)
    tensors = [output.sequences, *output.logits, *output.scores, output[-1].layers[0].keys]
    before = [tensor.clone() for tensor in tensors]
    same(base, model, 14, seed=1, ours=TREE, output_logits=True)
    assert all(map(torch.equal, tensors, before))


@pytest.mark.gpu
@pytest.mark.parametrize("compile", [True, False])
def test_compiled_and_eager_rounds_equal_stock(model_folder, adapter_folder, compile, caplog):
    base = AutoModelForCausalLM.from_pretrained(model_folder).cuda()
    model = SelfSpecModel.from_model(base, adapter_folder, compile)
    assert (model._runtime.backend.recorder is not None) == compile
    ours = TREE | {"draft_size": 5, "draft_length": 2}
    outputs = []
    for length in (9, 1, 300):
        assert same(base, model, length, ours=ours, **QWEN_25).stats.drafted
    thread = threading.Thread(target=lambda: outputs.append(same(base, model, 400, ours=ours)))
    thread.start()
    thread.join()
    assert outputs
    assert "failed" not in caplog.text and NOTICE not in caplog.text


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_half_precision_is_as_close_to_float32_as_stock_is(dtype):
    sizes = {"hidden_size": 512, "initializer_range": 0.04, "max_position_embeddings": 4096}
    base = tiny.make_model(**sizes).to("cuda", dtype)
    inputs = tiny.prompts(2300, device="cuda")
    call = {"max_new_tokens": 40, "eos_token_id": None, "return_dict_in_generate": True, "output_logits": True}
    output = SelfSpecModel.from_model(base).generate(**inputs, **call)
    with torch.no_grad():
        stock = base(output.sequences).logits[0, -41:-1].float()
        exact = base.float()(output.sequences).logits[0, -41:-1]
    assert (torch.cat(output.logits) - exact).norm() < 1.25 * (stock - exact).norm()


def test_a_head_trains_on_half_precision_weights(model_folder, tmp_path, device):
    loader = {"device": device, "dtype": torch.bfloat16}
    model = SelfSpecModel.from_pretrained(
        tiny.train_adapter(model_folder, tmp_path, 3000, {"loader": loader}), **loader
    )
    call = tiny.prompts(9, device=device) | {"max_new_tokens": 60, "return_dict_in_generate": True}
    assert model.generate(**call, speculation="tree").stats.tokens_per_round > 1.2


@pytest.mark.parametrize(
    "family",
    [
        "qwen3_5_text",
        *(
            pytest.param(family, marks=pytest.mark.slow)
            for family in ("granitemoehybrid", "lfm2", "jamba", "kimi_linear")
        ),
    ],
)
def test_a_hybrids_rounds_are_replayed(family, device, caplog):
    base = small_model(family).to(device)
    model = wrap(base)
    model._runtime = Runtime.open(base, untrained_head(base), model._runtime.options)
    wide = TREE | {"draft_size": 40, "draft_length": 3, "draft_width": 13}
    calls = [{"ours": wide}, {"drafter": "middling"}, {"ours": {"speculation": "off"}}]
    for call in calls:
        same(base, model, 3, 9, tokens=10, **call)
    with watch_captures(model) as record:
        accepted = [same(base, model, 70, 5, seed=1, tokens=10, **call).stats.accepted for call in calls]
    assert accepted[1] and (accepted[0] or family != "qwen3_5_text") and not record.called
    assert NOTICE not in caplog.text


def test_calls_that_come_and_go_record_nothing_once_the_pool_is_warm(base, model):
    backend = model._runtime.backend
    heads = model._runtime.loader.load([model._runtime.tuning.exit_layer])

    manager = model._runtime.caches
    kind = CacheKind(backend, (), tuple(heads.taps), has_few_shapes=True, in_inference_mode=False)

    def visit(lengths):
        leases = [manager.lend(kind, 1, length + 9) for length in lengths]
        caches = [lease.cache for lease in leases]
        with backend.autograd_off():
            for cache, length in zip(caches, lengths, strict=True):
                backend.prefill([[length] * length], [0], cache)
                cache.reserve([length], 1)
            root = Tree.of_lists([[7]], [[0]]).to(base.device)
            for cache, length in zip(caches, lengths, strict=True):
                logits = backend.verify(root, cache)
                expected = base(torch.tensor([[length] * length + [7]], device=base.device)).logits[:, -1:]
                torch.testing.assert_close(logits, expected, atol=2e-4, rtol=1e-3)
        for lease in leases:
            manager.take_back(lease)

    visit([5, 20, 9])
    with watch_captures(model) as record:
        for lengths in ([30], [2, 11, 40], [6, 6]):
            visit(lengths)
    assert not record.called
    assert len(idle_caches(model)) == 3
    manager.budget = 0
    visit([4])
    assert len(idle_caches(model)) == 1
