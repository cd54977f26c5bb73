"""On the command line, advice names flags."""

import ast
import re

import pytest

from selfspec.cli.console import with_flags
from tests.test_layout import SOURCES

# Only a program can cause these.
FOR_PROGRAMS = "cannot be moved or cast|are for adapters|needs adapter=|pack=False, or change|Use from_pretrained"


def messages(source):
    tree = ast.parse(source)
    docstrings = {node.value for node in ast.walk(tree) if isinstance(node, ast.Expr)}
    pieces = {piece for node in ast.walk(tree) if isinstance(node, ast.JoinedStr) for piece in node.values}
    for node in set(ast.walk(tree)) - docstrings - pieces:
        if isinstance(node, ast.JoinedStr):
            yield "".join(piece.value if isinstance(piece, ast.Constant) else "'x'" for piece in node.values)
        elif isinstance(node, ast.Constant) and isinstance(node.value, str):
            yield node.value


def test_no_message_that_a_command_can_show_names_an_argument():
    names = "speculation|compile|pack|quantize|low_bit_draft|remember|adapter|base|dtype|device|device_map|revision"
    for path, source in SOURCES.items():
        for message in messages(source) if path.name not in ("console.py", "card.py") else ():
            assert re.search(FOR_PROGRAMS, message) or not re.search(rf"\b({names})=", with_flags(message)), path


@pytest.mark.parametrize(
    ("arguments", "advice"),
    [
        (["--speculation", "tre"], "Unknown --speculation tre. Did you mean 'tree'?"),
        (["--speculation", "tree"], "or use --speculation auto, which"),
        (["--model", "HEAD", "--adapter", "HEAD"], "so leave out --adapter."),
    ],
)
def test_an_error_names_the_flag(cli, model_folder, adapter_folder, arguments, advice):
    arguments = [adapter_folder if argument == "HEAD" else argument for argument in arguments]
    assert advice in cli("generate", "Hi", "--model", model_folder, *arguments)[2]


def test_users_text_and_names_stay_as_they_are():
    quoted = "runs/compile=True.csv: the model's row holds 'set compile=True here'."
    assert with_flags(f"{quoted} Use compile=False.") == f"{quoted} Use --no-compile."
