import subprocess
import sys


def test_a_bad_recipe_is_refused_before_torch_is_imported(tmp_path):
    recipe = tmp_path / "recipe.yaml"
    recipe.write_text("epochs: 0\n")
    program = """
import contextlib, sys
from selfspec.cli import main
with contextlib.suppress(SystemExit):
    main(["train", "--model", "any", "--recipe", sys.argv[1]])
assert not {"torch", "transformers"} & set(sys.modules)
"""
    result = subprocess.run([sys.executable, "-c", program, recipe], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert "Bad training setting" in result.stderr
