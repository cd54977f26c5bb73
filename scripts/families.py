"""Builds a tiny random model of every causal family in the installed transformers, and says how selfspec runs it.

    python scripts/families.py [--write docs/models.md] [FAMILY ...]

A family that is not refused must give stock's tokens under a scripted drafter, train a head, and give them again
with a tree from that head. The exit status is 1 if one gives other tokens or a traceback.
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
from unittest import mock

import torch
import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

sys.path.insert(0, str(Path(__file__).parents[1]))

from selfspec import SelfSpecError, SelfSpecModel
from selfspec.backends.cpu.backend import CpuBackend
from selfspec.errors import first_line
from selfspec.kernel.library import load_library
from selfspec.model import runtime_of
from selfspec.models.kinds import REMEDY
from selfspec.models.packing import is_packed
from tests import tiny
from tests.harness import scripted
from tests.shrinking import save_small

WRAPPERS = ["mistral3"]  # that transformers does not list as causal models
RUNS, UNBUILT, FAULT = ("fused", "packed", "stock modules"), "not built", "FAULT"
START, END = "<!-- families -->", "<!-- end of families -->"


def try_family(family: str, folder: Path) -> tuple[str, str]:
    """The verdict, and its reason."""
    calls = [tiny.prompts(*lengths) | {"max_new_tokens": 12, "do_sample": False} for lengths in ((13,), (3, 11))]
    try:
        stock = save_small(folder / "model", family)
        expected = [stock.generate(**call) for call in calls]
    except Exception as error:
        return UNBUILT, first_line(error)
    try:
        model = SelfSpecModel.from_pretrained(folder / "model", device="cpu")
    except SelfSpecError as refusal:
        return "refused", str(refusal)
    for call, tokens in zip(calls, expected, strict=True):
        with scripted("middling", tokens, call["attention_mask"]):
            assert torch.equal(model.generate(**call), tokens), "other tokens under the scripted drafter"
    trained = SelfSpecModel.from_pretrained(
        tiny.train_adapter(folder / "model", folder / "head", 100, answer_tokens=12), device="cpu"
    )
    for call, tokens in zip(calls, expected, strict=True):
        assert torch.equal(trained.generate(**call, speculation="tree"), tokens), "other tokens under a head's tree"
    return RUNS[0 if isinstance(runtime_of(model).backend, CpuBackend) else 1 if is_packed(model) else 2], ""


@contextlib.contextmanager
def untimed() -> Iterator[None]:
    """Timing a tiny model takes longer than all the rest, and says nothing."""
    with (
        mock.patch("selfspec.measuring.best_times", lambda turn, repeats: turn()),
        mock.patch("selfspec.training.finishing.try_adapter", lambda backend, adapter, *_: (adapter, {})),
    ):
        yield


def table(results: dict[str, tuple[str, str]]) -> str:
    groups = defaultdict(list)
    for family, (verdict, reason) in results.items():
        cause = re.sub(r"^\S+ | \(.*\)| \w+For\w+| by [\d.]+%", "", reason.removesuffix(REMEDY)).strip(" .")
        cause = "its layers cannot be called one by one" if "one by one" in cause else cause
        cause = "differs from its own forward when run layer by layer" if "layer by layer" in reason else cause
        groups[f"refused: {cause}" if verdict == "refused" else verdict].append(family)
    order = sorted(groups, key=lambda name: (RUNS.index(name) if name in RUNS else 3 + (name == UNBUILT), name))
    rows = [f"| {name} | {len(groups[name])} | {', '.join(groups[name])} |" for name in order]
    return "\n".join(
        [f"| Under transformers {transformers.__version__} | Count | `model_type` |", "|---|---|---|", *rows]
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("families", nargs="*", default=sorted({*MODEL_FOR_CAUSAL_LM_MAPPING_NAMES, *WRAPPERS}))
    parser.add_argument("--write", type=Path, help="the page whose table to replace")
    arguments, results = parser.parse_args(), {}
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
                    results[family] = try_family(family, Path(folder))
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
