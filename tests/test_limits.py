"""Past a limit comes a quick refusal."""

import json
import shutil

import pytest

from selfspec import SelfSpecError
from selfspec.heads.learning.recipe import Recipe, load_recipe
from selfspec.model import SelfSpecModel
from selfspec.runtime.tuning import find_tuning, save_tuning
from tests import tiny

SIZES = ["tokens", "minutes", "rank", "prompt_tokens", "answer_tokens", "teacher_rows", "buffer_tokens", "epochs"]


@pytest.mark.parametrize("name", [*SIZES, "step_tokens", "unroll", "seed"])
def test_a_recipes_sizes(name, tmp_path):
    assert name in Recipe.model_fields
    (path := tmp_path / "recipe.yaml").write_text(f"{name}: {10**20}")
    with pytest.raises(SelfSpecError, match=f"{name}: Input should be less than"):
        load_recipe(path)


@pytest.mark.parametrize("text", ["#" * 70_000, "a: &a [1]\nb: [" + "*a, " * 17 + "]"], ids=["bytes", "aliases"])
def test_a_recipes_file(text, tmp_path):
    (path := tmp_path / "recipe.yaml").write_text(text)
    with pytest.raises(SelfSpecError, match="past the limit"):
        load_recipe(path)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda config: config["exits"][0].update(greedy_rates=[0.1] * 33), "at most 32 items"),
        (lambda config: config["exits"][0].update(rank=10**12), "less than or equal to 8192"),
        (lambda config: config.update(exits=config["exits"] * 2), "listed twice"),
        (lambda config: config.update(exits=config["exits"] * 99), "at most 64 items"),
        (lambda config: config.update(more=[0] * 1_000_000), "limit of 1 MB"),
    ],
)
def test_an_adapters_config(adapter_folder, tmp_path, change, message):
    path = shutil.copytree(adapter_folder, tmp_path / "head") / "selfspec_config.json"
    change(config := json.loads(path.read_text()))
    path.write_text(json.dumps(config))
    with pytest.raises(SelfSpecError, match=message):
        SelfSpecModel.from_pretrained(path.parent)


def test_the_largest_sequoia_tree(adapter_folder):
    model = SelfSpecModel.from_pretrained(adapter_folder, device="cpu")
    call = {"speculation": "sequoia", "draft_size": 256, "draft_length": 256, "return_dict_in_generate": True}
    assert model.generate(**tiny.prompts(5), max_new_tokens=2, **call).stats.drafted == 256


@pytest.mark.parametrize(
    "change",
    [{"exit_layer": 9}, {"plan": {"levels": 1, "width": 1, "size": 10**9}}, {"costs": {"tokens": [1, 1, 1]}}],
)
def test_an_unsound_tuning_is_set_aside(adapter_folder, change, caplog):
    tuning = SelfSpecModel.from_pretrained(adapter_folder)._runtime.tuning
    path, content = save_tuning("unsound", tuning), tuning.model_dump()
    assert find_tuning("unsound", [1, 2]) == tuning
    path.write_text(json.dumps(content | change | {"costs": content["costs"] | change.get("costs", {})}))
    assert find_tuning("unsound", [1, 2]) is None
    assert "measured afresh" in caplog.text
