"""What a round needs to run at a GPU's pace, shown on the CPU."""

import functools
import itertools
from dataclasses import replace
from unittest import mock

import pytest
import torch
from torch._dynamo.utils import counters
from torch._subclasses import FakeTensorMode
from torch.overrides import TorchFunctionMode
from transformers import TopKLogitsWarper, TopPLogitsWarper

from selfspec.adapter.files import load_adapter
from selfspec.backends.cuda.backend import CudaBackend
from selfspec.decoding.backend import Options
from selfspec.decoding.decoder import Decoder
from selfspec.decoding.picking import Picker, match
from selfspec.decoding.text import Text
from selfspec.decoding.tree import bucket
from selfspec.drafting.costs import Costs, Plan, best_plan
from selfspec.drafting.pools import DraftInputs, TensorPool
from selfspec.drafting.tree import Roots, draft_likely
from selfspec.heads.drafting import HeadLoader
from selfspec.hf.parts import ModelParts
from selfspec.model import SelfSpecModel
from tests import replay, tiny
from tests.harness import assert_same

TREE = {"speculation": "tree", "draft_size": 5, "draft_length": 2}


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()
    counters.clear()


@pytest.fixture(scope="module")
def base():
    """Asking a model for hidden states, as other tests do, leaves hooks on it that older compilers cannot trace."""
    return tiny.make_model()


@pytest.fixture
def capture_only():
    """Captures and functionalises every graph, but generates no code, which takes most of the time."""
    with mock.patch.object(torch, "compile", functools.partial(torch.compile, backend="aot_eager")):
        yield


def graphs():
    return counters["stats"]["unique_graphs"]


@pytest.mark.slow
def test_compiled_rounds_equal_stock_and_nothing_compiles_after_warm_up(base, adapter_folder, caplog):
    model = SelfSpecModel.from_pretrained(adapter_folder, compile=True, device="cpu")
    assert assert_same(base, model, tiny.prompts(9), ours=TREE, max_new_tokens=30).stats.accepted
    assert graphs() == 4  # catch up, draft, verify and keep, each whole
    for length in (1, 40, 250, 400):
        assert_same(base, model, tiny.prompts(length), ours=TREE, max_new_tokens=30)
    assert graphs() == 4
    assert caplog.text.count("Compiling rounds") == 1
    assert "failed" not in caplog.text
    assert 0 < largest_allocation_in_a_round(model) < 0.5  # the generated code writes in place


def largest_allocation_in_a_round(model):
    """Gives it as a share of one layer's keys."""
    sizes = []
    rounds = itertools.count()
    step = Decoder.step

    def profiled(decoder):
        if next(rounds) == 0:  # in which the head catches up with the prompt
            step(decoder)
            return
        with torch.profiler.profile(profile_memory=True) as profile:
            step(decoder)
        keys = decoder.cache.keys[0].nbytes
        sizes.extend(event.nbytes() / keys for event in profile.profiler.kineto_results.events())

    with mock.patch.object(Decoder, "step", profiled):
        model.generate(**tiny.prompts(9), **TREE, max_new_tokens=12, eos_token_id=None)
    return max(sizes)


@pytest.mark.slow
def test_auto_compiles_for_sampling_batches_and_custom_processors(base, adapter_folder, capture_only, caplog):
    model = SelfSpecModel.from_model(base, adapter_folder, compile=True)
    auto = {"ours": {"draft_size": 3, "draft_length": 2}, "max_new_tokens": 40}
    counts = []
    for temperature in (0.5, 0.9):
        assert assert_same(base, model, tiny.prompts(9), do_sample=True, temperature=temperature, **auto).stats.drafted
        assert_same(base, model, tiny.prompts(9), do_sample=True, temperature=50.0, **auto)  # where it drafts nothing
        counts.append(graphs())
    assert counts[0] == counts[1]
    assert_same(base, model, tiny.prompts(9), logits_processor=[lambda ids, scores: -scores], **auto)
    assert_same(base, model, tiny.prompts(3, 9), eos_token_id=list(range(0, 256, 20)), **auto)
    assert "failed" not in caplog.text


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*other weights")
@pytest.mark.parametrize("family", ["gemma2", "gemma3", "gpt2", "phi3", "qwen3"])
def test_other_families_capture_whole(family, capture_only, caplog):
    kinds = tiny.FAMILIES[family][1].get("layer_types")
    base = tiny.make_model(family, num_hidden_layers=2, **{"layer_types": kinds[:2]} if kinds else {})
    assert_same(base, SelfSpecModel.from_model(base, compile=True), tiny.prompts(12), "middling", max_new_tokens=12)
    assert graphs() == 2  # verify and keep
    assert "failed" not in caplog.text


def test_a_failure_falls_back_with_one_notice(base, adapter_folder, caplog):
    def broken(graph, inputs):
        raise RuntimeError("no compiler")

    with mock.patch.object(torch, "compile", functools.partial(torch.compile, backend=broken)):
        model = SelfSpecModel.from_model(base, adapter_folder, compile=True)
        for ours in (TREE, {}, {"speculation": "off"}):
            assert_same(base, model, tiny.prompts(9), ours=ours, max_new_tokens=12)
    assert caplog.text.count("Compiling failed") == 1


@pytest.mark.slow
def test_unlike_cpus_do_not_share_compiled_code(base, adapter_folder):
    def tag_when_compiling(capability):
        tags = []

        def record(graph, inputs):
            tags.append(torch.compiler.config.cache_key_tag)
            raise RuntimeError("one graph is enough")

        with (
            mock.patch.object(torch, "compile", functools.partial(torch.compile, backend=record)),
            mock.patch.object(torch.backends.cpu, "get_cpu_capability", return_value=capability),
        ):
            model = SelfSpecModel.from_model(base, adapter_folder, compile=True)
            model.generate(**tiny.prompts(9), speculation="off", max_new_tokens=3)
        return tags[0]

    with torch.compiler.config.patch(cache_key_tag="mine"):
        narrow, wide, narrow_again = map(tag_when_compiling, ("AVX2", "AVX512", "AVX2"))
        assert torch.compiler.config.cache_key_tag == "mine"
    assert narrow == narrow_again != wide
    assert narrow.startswith("mine")


@pytest.mark.slow
@pytest.mark.parametrize("sampling", [{}, {"do_sample": True, "temperature": 0.7, "top_p": 0.9}])
@pytest.mark.parametrize("lengths", [(9,), (4, 9)])
def test_a_round_has_one_transfer_to_the_host(base, adapter_folder, sampling, lengths):
    class Transfers(TorchFunctionMode):
        """Counts every read of a tensor, except while the text works on its own copy of the tokens, on the host."""

        READS = ("item", "tolist", "cpu", "numpy", "nonzero", "__bool__", "__int__", "__float__", "__index__")
        count = 0
        paused = False

        def __torch_function__(self, function, types, args=(), kwargs=None):
            if not self.paused and getattr(function, "__name__", "") in self.READS:
                self.count += 1
            return function(*args, **kwargs or {})

    model = replay.wrap(base, adapter_folder)
    counts = []
    step = Decoder.step

    def counted(decoder):
        def emit(*arguments):
            with mock.patch.object(transfers, "paused", True):
                Text.emit(decoder.text, *arguments)

        with Transfers() as transfers, mock.patch.object(decoder.text, "emit", emit):
            step(decoder)
        counts.append(transfers.count)

    model._runtime.backend.recorder.stop("checking a graph reads the device")
    with mock.patch.object(Decoder, "step", counted):
        for speculation in ("auto", "tree"):
            model.generate(**tiny.prompts(*lengths), max_new_tokens=30, speculation=speculation, **sampling)
    assert set(counts) == {1}


def test_a_round_makes_no_tensor_on_another_device_and_reads_no_value(adapter_folder):
    """Fake tensors have a device but no values, and refuse to mix devices."""
    base = tiny.make_model()
    adapter = load_adapter(adapter_folder)
    meta = torch.device("meta")
    parts = ModelParts(base)
    base.to(meta)
    parts.device = meta
    parts.shapes = [replace(shape, device=meta) for shape in parts.shapes]
    backend = CudaBackend(parts, Options())
    heads = HeadLoader(backend, adapter.head_set).load([2])
    cache = backend.new_cache(2, 64, [2])
    cache.set_first([1, 2])
    with FakeTensorMode(allow_non_fake_inputs=True), torch.no_grad():
        ints = functools.partial(torch.ones, dtype=torch.long, device=meta)
        floats = functools.partial(torch.ones, device=meta)
        plan = Plan(levels=3, width=2, size=12, copied=4)
        noise = floats(2, 8, tiny.VOCABULARY)
        roots = Roots(ints(2, 1), plan.depth, ints(2, 1))
        inputs = DraftInputs(ints(2, 4), floats(2, 4), noise, floats(1))
        tree, exited = draft_likely(cache, heads, roots, plan, inputs, TensorPool)
        logits = backend.verify(tree, cache, exited)
        seen = floats(2, tiny.VOCABULARY) > 0
        picker = Picker(True, 1.1, (), (TopKLogitsWarper(20), TopPLogitsWarper(0.9)))
        paths, picks = match(tree, logits, picker, noise, seen, plan.depth)
        cache.keep(paths)
    assert (picks.device, picks.shape, tree.size) == (meta, (2, 8), 13)


def test_a_flat_cost_curve_gets_a_large_tree_and_a_steep_one_a_small(adapter_folder):
    exit = (
        load_adapter(adapter_folder).config.exits[0].model_copy(update={"greedy_rates": [0.5, 0.12, 0.06, 0.04, 0.03]})
    )
    common = {"tokens": [1, 6, 64], "reading": 0, "attending": 0, "head": 0.05, "layer": 0.03}
    assert 16 <= best_plan(Costs(passes=[1, 1.01, 1.15], **common), exit).size <= 64
    assert best_plan(Costs(passes=[1, 1.25, 11], **common), exit).size <= 5


def test_buckets_are_few_and_waste_little():
    assert sorted({bucket(slots) for slots in range(1, 2049)}) == [256, 384, 512, 768, 1024, 1536, 2048]
    assert all(slots <= bucket(slots) <= max(256, 1.5 * slots) for slots in range(1, 9000))
