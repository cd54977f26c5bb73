"""Builds a tiny random model of every causal family in the installed transformers, and says how selfspec runs it.

    python scripts/families.py [--train] [--write docs/models.md] [FAMILY ...]

A family that runs must give stock's tokens and logits under scripted trees, alone and in a padded batch. With
--train it must also train a head, and give them again with that. The exit status is 1 if one does not.
"""

import argparse
import contextlib
import io
import logging
import os
import re
import sys
import tempfile
import traceback
import warnings
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import torch
import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

sys.path.insert(0, str(Path(__file__).parents[1]))

from selfspec import SelfSpecError
from selfspec.backends.cpu.kernel.library import load_library
from selfspec.backends.cpu.packing import is_packed
from selfspec.decoding.cache import KVCache
from selfspec.decoding.decoder import Draft
from selfspec.decoding.text import Text
from selfspec.decoding.tree import Tree
from selfspec.drafting.base import Method
from selfspec.drafting.costs import Costs
from selfspec.errors import first_line
from selfspec.hf.kinds import REMEDY, check_supported
from selfspec.model import SelfSpecModel, runtime_of
from selfspec.runtime.methods import METHODS
from tests import tiny
from tests.harness import Scripted
from tests.shrinking import save_small

WRAPPERS = [
    "mistral3",
    "llava",
    "lfm2_vl",
    "paligemma",
    "qwen2_5_vl",
    "qwen3_vl",
    "smolvlm",
]  # that transformers does not list as causal models
RUNS = ("fused", "packed", "stock modules")
UNBUILT = "not built"
FAULT = "FAULT"
COSTS = Costs(tokens=[1, 8], passes=[2e-3, 3e-3], reading=0, attending=0, head=2e-4, layer=1e-4)
START = "<!-- families -->"
END = "<!-- end of families -->"


class BranchingDrafter(Scripted):
    """Drafts three tokens of its chain, with a wrong sibling before each."""

    max_nodes = 7

    def draft(self, text: Text, cache: KVCache) -> Draft:
        chains = (self.chain(row, len(text.texts[row]))[:3] for row in text.rows)
        nodes = [[node for token in chain for node in ((token + 1) % 256, token)] for chain in chains]
        tokens = [[text.texts[row][-1], *row_nodes] for row, row_nodes in zip(text.rows, nodes, strict=True)]
        return Draft(Tree.of_lists(tokens, [[0, 0, 0, 2, 2, 4, 4]] * len(tokens)), 3)


def check(output: Any, expected: Any) -> None:
    assert torch.equal(output.sequences, expected.sequences), "other tokens than stock's"
    torch.testing.assert_close(output.logits, expected.logits, atol=3e-3, rtol=1e-3)


def try_family(family: str, folder: Path, train: bool) -> tuple[str, str]:
    """The verdict, and its reason."""
    settings = {"max_new_tokens": 8, "do_sample": False, "return_dict_in_generate": True, "output_logits": True}
    calls = [tiny.prompts(*lengths) | settings for lengths in ((13,), (3, 11))]
    try:
        stock = save_small(folder / "model", family)
        expected = [stock.generate(**calls[0])]
    except Exception as error:
        return refusal_by_config(family) or (UNBUILT, first_line(error))
    with contextlib.suppress(RuntimeError):  # a family's own forward may fail on padding
        expected.append(stock.generate(**calls[1]))
    try:
        model = SelfSpecModel.from_pretrained(folder / "model", device="cpu")
    except SelfSpecError as refusal:
        return "refused", str(refusal)
    for call, output in zip(calls, expected, strict=False):
        drafter = BranchingDrafter("middling", output.sequences, call["attention_mask"])
        with mock.patch.dict(METHODS, auto=Method(mock.Mock(return_value=drafter), needs_head=False)):
            check(model.generate(**call), output)
    if train:
        head = tiny.train_adapter(folder / "model", folder / "head", 50, answer_tokens=8)
        trained = SelfSpecModel.from_pretrained(head, device="cpu")
        check(trained.generate(**calls[0], speculation="tree"), expected[0])
        runtime = runtime_of(trained)
        heads = runtime.loader.load([runtime.heads.default])
        assert bool(heads.fused) == runtime.backend.traits.traces, "its head runs outside the kernel"
    backend = runtime_of(model).backend
    fused, packed, stock = RUNS
    if backend.traits.traces:
        return fused, ""
    return packed if is_packed(model) else stock, backend.obstacle or ""


def refusal_by_config(family: str) -> tuple[str, str] | None:
    with contextlib.suppress(Exception):
        try:
            check_supported(transformers.AutoConfig.for_model(family))
        except SelfSpecError as refusal:
            return "refused", str(refusal)
    return None


@contextlib.contextmanager
def untimed() -> Iterator[None]:
    """Timing a tiny model takes longer than all the rest, and says nothing."""
    with (
        mock.patch("selfspec.runtime.tuning.measure_costs", return_value=COSTS),
        mock.patch("selfspec.training.finishing.try_adapter", lambda backend, adapter, *_: (adapter, [], None)),
    ):
        yield


def table(results: dict[str, tuple[str, str]]) -> str:
    groups = defaultdict(list)
    for family, (verdict, reason) in results.items():
        cause = re.sub(r"^\S+ | \(.*\)| \w+For\w+| by [\d.]+%", "", reason.removesuffix(REMEDY)).strip(" .")
        cause = "its layers cannot be called one by one" if "one by one" in cause else cause
        cause = "differs from its own forward when run layer by layer" if "layer by layer" in reason else cause
        cause = "fails over a DynamicCache" if "over a DynamicCache" in reason else cause
        cause = (
            re.sub(r"has layers of type .*, whose", "has sparse attention, whose", cause)
            if "_attention" in cause
            else cause
        )
        groups[f"refused: {cause}" if verdict == "refused" else verdict].append(family)
    order = [name for name in RUNS if name in groups]
    order += sorted(groups.keys() - set(RUNS), key=lambda name: (name == UNBUILT, name))
    rows = [f"| {name} | {len(groups[name])} | {', '.join(groups[name])} |" for name in order]
    return "\n".join(
        [f"| Under transformers {transformers.__version__} | Count | `model_type` |", "|---|---|---|", *rows]
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("families", nargs="*", default=sorted({*MODEL_FOR_CAUSAL_LM_MAPPING_NAMES, *WRAPPERS}))
    parser.add_argument("--train", action="store_true", help="takes several times as long")
    parser.add_argument("--write", type=Path, help="the page whose table to replace")
    arguments = parser.parse_args()
    results = {}
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    torch.set_num_threads(1)
    cache = tempfile.TemporaryDirectory()  # for the costs that loading keeps
    load_library()
    os.environ["SELFSPEC_CACHE"] = cache.name
    for family in arguments.families:
        with tempfile.TemporaryDirectory() as folder:
            try:
                with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()), untimed():
                    results[family] = try_family(family, Path(folder), arguments.train)
            except Exception:
                results[family] = FAULT, traceback.format_exc(limit=-4)
        print(family, *filter(None, results[family]), sep=": ", flush=True)
    if any(verdict == FAULT for verdict, _ in results.values()):
        sys.exit(1)
    if page := arguments.write:
        before, rest = page.read_text().split(START)
        page.write_text(f"{before}{START}\n{table(results)}\n{END}{rest.split(END)[1]}")


if __name__ == "__main__":
    main()
