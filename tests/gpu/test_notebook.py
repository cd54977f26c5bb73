import json
import shlex
from pathlib import Path
from unittest import mock

import pytest

NOTEBOOK = Path(__file__).parents[2] / "examples/train_and_benchmark.ipynb"


@pytest.mark.slow
def test_the_notebooks_cells_run_on_a_tiny_model(cli, model_folder, tmp_path, monkeypatch):
    cells = json.loads(NOTEBOOK.read_bytes())["cells"]
    settings, *steps = ("".join(cell["source"]) for cell in cells if cell["cell_type"] == "code")
    monkeypatch.chdir(tmp_path)
    Path("quick.yaml").write_text("{rank: 8, answer_tokens: 48, prompt_tokens: 400, step_tokens: 512}")
    names = {}
    exec(settings, names)
    small = {"MODEL": model_folder, "BUDGET": "--tokens 300 --recipe quick.yaml", "NEW_TOKENS": 6, "SHAPE": "tiny"}
    assert small.keys() <= names.keys()
    names |= small
    with (
        mock.patch.multiple("selfspec.training.trial", LEAST_PROMPTS=1, NEW_TOKENS=8),
        mock.patch("selfspec.bench.limits.PROBE_SHAPE", (256, 256)),
    ):
        for step in steps:
            if step.startswith("!selfspec "):
                status, *printed = cli(*shlex.split(step.format(**names))[1:])
                assert status == 0, printed
            else:
                exec(step, names)
    assert json.loads(Path("bench.json").read_bytes())
    assert names["output"].stats.new_tokens
