"""What a round needs to run at a GPU's pace, shown on the CPU."""

import functools
from unittest import mock

import pytest
import torch
from torch._dynamo.utils import counters
from torch._subclasses import FakeTensorMode
from torch.overrides import TorchFunctionMode
from transformers import TopKLogitsWarper, TopPLogitsWarper

from selfspec import SelfSpecModel
from selfspec.adapter.files import load_adapter
from selfspec.decoding.generation import Generation
from selfspec.decoding.ledger import Ledger
from selfspec.decoding.matching import Picker
from selfspec.decoding.round import Round
from selfspec.decoding.static import bucket
from selfspec.drafting.costs import Costs, best_plan
from selfspec.drafting.growth import Roots
from selfspec.drafting.head_drafter import HeadDrafter, Heads
from selfspec.drafting.likely import Plan
from selfspec.drafting.offers import Hints
from selfspec.runtime.passes import Passes
from selfspec.runtime.probe import choose_runner
from tests import tiny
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


def test_compiled_rounds_equal_stock_and_nothing_compiles_after_warm_up(base, adapter_folder, caplog):
    model = SelfSpecModel.from_pretrained(adapter_folder, compile=True, device="cpu")
    assert assert_same(base, model, tiny.prompts(9), ours=TREE, max_new_tokens=30).stats.accepted
    assert graphs() == 3  # draft, verify and close up, each whole
    for length in (1, 40, 250, 400):
        assert_same(base, model, tiny.prompts(length), ours=TREE, max_new_tokens=30)
    assert graphs() == 3
    assert caplog.text.count("Compiling rounds") == 1
    assert "failed" not in caplog.text


def test_auto_compiles_for_sampling_batches_and_custom_processors(base, adapter_folder, capture_only, caplog):
    model = SelfSpecModel.from_model(base, adapter_folder, compile=True)
    auto = {"ours": {"draft_size": 3, "draft_length": 2}, "max_new_tokens": 40}
    for temperature in (0.5, 0.9):
        before = graphs()
        assert assert_same(base, model, tiny.prompts(9), do_sample=True, temperature=temperature, **auto).stats.drafted
    assert graphs() - before <= 3  # at most the plain round, the first time the planner falls back to it
    assert_same(base, model, tiny.prompts(9), logits_processor=[lambda ids, scores: -scores], **auto)
    assert_same(base, model, tiny.prompts(3, 9), eos_token_id=list(range(0, 256, 20)), **auto)
    assert "failed" not in caplog.text


@pytest.mark.filterwarnings("ignore:.*other weights")
@pytest.mark.parametrize("family", ["gemma2", "gemma3", "gpt2", "phi3", "qwen3"])
def test_other_families_capture_whole(family, capture_only, caplog):
    kinds = tiny.FAMILIES[family][1].get("layer_types")
    base = tiny.make_model(family, num_hidden_layers=2, **{"layer_types": kinds[:2]} if kinds else {})
    assert_same(base, SelfSpecModel.from_model(base, compile=True), tiny.prompts(12), "middling", max_new_tokens=12)
    assert graphs() == 3
    assert "failed" not in caplog.text


def test_a_failure_falls_back_with_one_notice(base, adapter_folder, caplog):
    def broken(graph, inputs):
        raise RuntimeError("no compiler")

    with mock.patch.object(torch, "compile", functools.partial(torch.compile, backend=broken)):
        model = SelfSpecModel.from_model(base, adapter_folder, compile=True)
        for ours in (TREE, {}, {"speculation": "off"}):
            assert_same(base, model, tiny.prompts(9), ours=ours, max_new_tokens=12)
    assert caplog.text.count("Compiling failed") == 1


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


@pytest.mark.parametrize("sampling", [{}, {"do_sample": True, "temperature": 0.7, "top_p": 0.9}])
@pytest.mark.parametrize("lengths", [(9,), (4, 9)])
def test_a_round_has_one_transfer_to_the_host(base, adapter_folder, sampling, lengths):
    class Transfers(TorchFunctionMode):
        """Counts every read of a tensor, except while the ledger works on its own copy of the text, on the host."""

        READS = ("item", "tolist", "cpu", "numpy", "nonzero", "__bool__", "__int__", "__float__", "__index__")
        count, paused = 0, False

        def __torch_function__(self, function, types, args=(), kwargs=None):
            self.count += not self.paused and getattr(function, "__name__", "") in self.READS
            return function(*args, **kwargs or {})

    fixed = SelfSpecModel.from_model(base, adapter_folder)
    fixed._engine.fixed_shapes = True
    counts, run_round = [], Generation._run_round

    def counted(generation):
        def emit(*arguments):
            with mock.patch.object(transfers, "paused", True):
                Ledger.emit(generation.ledger, *arguments)

        with Transfers() as transfers, mock.patch.object(generation.ledger, "emit", emit):
            run_round(generation)
        counts.append(transfers.count)

    with mock.patch.object(Generation, "_run_round", counted):
        for speculation in ("auto", "tree"):
            fixed.generate(**tiny.prompts(*lengths), max_new_tokens=30, speculation=speculation, **sampling)
    assert set(counts) == {1}


def test_a_round_makes_no_tensor_on_another_device_and_reads_no_value(adapter_folder):
    """Fake tensors have a device but no values, and refuse to mix devices."""
    base, adapter = tiny.make_model(), load_adapter(adapter_folder)
    runner, meta = choose_runner(base), torch.device("meta")
    base.to(meta)
    runner = type(runner)(runner.anatomy, [type(part)(**vars(part) | {"device": meta}) for part in runner.layouts])
    round = Round(Passes(runner, [2]), HeadDrafter(Heads(runner, adapter), [2]))
    store = round.new_store(2, 64)
    with FakeTensorMode(allow_non_fake_inputs=True), torch.no_grad():
        ints = functools.partial(torch.ones, dtype=torch.long, device=meta)
        floats = functools.partial(torch.ones, device=meta)
        plan, noise = Plan(levels=3, width=2, size=12, copied=4), floats(2, 8, tiny.VOCABULARY)
        roots = Roots(ints(2, 1), ints(2, 1), extent=64, redo=plan.depth, first=ints(2), filler=ints(2, 1))
        tree, exit_states = round.draft(store, roots, plan, Hints(ints(2, 4), floats(2, 4), noise, floats(())))
        logits, seen = round.verify(store, roots, tree, exit_states), floats(2, tiny.VOCABULARY) > 0
        picker = Picker(True, 1.1, (), (TopKLogitsWarper(20), TopPLogitsWarper(0.9)))
        path, picks = round.match(tree, logits, picker, noise, seen, plan.depth)
        round.close_up(store, roots.lengths, path)
    assert (picks.device, picks.shape, tree.size) == (meta, (2, 8), 13)


def test_a_flat_cost_curve_gets_a_large_tree_and_a_steep_one_a_small(adapter_folder):
    exit = load_adapter(adapter_folder).exits[0].model_copy(update={"greedy_rates": [0.5, 0.12, 0.06, 0.04, 0.03]})
    common = {"tokens": [1, 6, 64], "reading": 0, "attending": 0, "head": 0.05, "layer": 0.03}
    assert 16 <= best_plan(Costs(passes=[1, 1.01, 1.15], **common), exit).size <= 64
    assert best_plan(Costs(passes=[1, 1.25, 11], **common), exit).size <= 5


def test_buckets_are_few_and_waste_little():
    assert sorted({bucket(slots) for slots in range(1, 2049)}) == [256, 384, 512, 768, 1024, 1536, 2048]
    assert all(slots <= bucket(slots) <= max(256, 1.5 * slots) for slots in range(1, 9000))
