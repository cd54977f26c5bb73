"""Peak memory and disk of a training run, and of one with ten times the tokens."""

import contextlib
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil
from common import parser, print_markdown

options = parser(__doc__)
options.add_argument("--tokens", type=int, default=4096, help="of the shorter run, and of a buffer")
arguments = options.parse_args()


def footprint(tokens: int) -> tuple[int, float, float]:
    with tempfile.TemporaryDirectory() as scratch:
        recipe, output = Path(scratch, "recipe.yaml"), Path(scratch, "head")
        recipe.write_text(f"{{tokens: {tokens}, buffer_tokens: {arguments.tokens}}}")
        command = ["train", "--model", arguments.model, "--recipe", str(recipe), "--output", str(output)]
        run, memory, disk = psutil.Popen([sys.executable, "-m", "selfspec", *command], stderr=subprocess.DEVNULL), 0, 0
        while run.poll() is None:
            with contextlib.suppress(OSError, psutil.Error):  # files and the process come and go
                memory = max(memory, run.memory_info().rss)
                disk = max(disk, sum(path.stat().st_size for path in output.rglob("*.safetensors")))
            time.sleep(0.02)
        assert run.returncode == 0
    return tokens, memory / 1e9, disk / 1e6


print_markdown(
    ("tokens", "peak memory, GB", "peak disk, MB"), map(footprint, (arguments.tokens, 10 * arguments.tokens))
)
