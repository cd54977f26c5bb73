"""The kernel's threads."""

import os
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest import mock

import pytest
import torch

from selfspec import SelfSpecModel
from selfspec.backends.cpu import backend
from selfspec.backends.cpu.kernel import interface, library, matrices
from selfspec.backends.cpu.kernel.building import SOURCES, compilers
from selfspec.backends.cpu.kernel.matrices import pack
from selfspec.utils.machine import usable_cores
from tests import tiny
from tests.harness import run

needs_kernel = pytest.mark.skipif(library.load_library() is None, reason="no C compiler")


@needs_kernel
def test_any_number_of_threads_and_callers_gives_the_same_bits():
    """More threads than cores lose their cores all the time, as on a busy machine."""
    torch.manual_seed(0)
    matrix, x = pack(torch.randn(700, 96).bfloat16()), torch.randn(5, 96)
    expected = matrix(x)
    for threads in (2, 7):
        with mock.patch.object(matrices, "count_threads", return_value=threads), ThreadPoolExecutor(3) as callers:
            assert all(callers.map(lambda _: torch.equal(matrix(x), expected), range(60)))


@needs_kernel
@pytest.mark.parametrize("loader", [{}, {"quantize": "4bit"}, {"quantize": "8bit"}, {"dtype": "bfloat16"}])
def test_many_threads_cut_a_model_finer_and_change_no_bit(tmp_path, loader):
    model = SelfSpecModel.from_pretrained(tiny.save_model(tmp_path, dtype=torch.bfloat16), remember=False, **loader)
    arguments = {"max_new_tokens": 6, "output_logits": True, "eos_token_id": None}
    expected = torch.cat(run(model, tiny.prompts(90), **arguments)[0].logits)
    for threads in (5, 16):
        with mock.patch.object(backend, "count_threads", return_value=threads):
            assert torch.equal(torch.cat(run(model, tiny.prompts(90), **arguments)[0].logits), expected)


@needs_kernel
def test_a_small_model_has_pieces_for_many_threads(tmp_path):
    program = tmp_path / "pieces"
    source = Path(__file__).with_name("pieces.c")
    subprocess.run(
        [*compilers()[0], "-DLANES=16", "-pthread", f"-I{SOURCES}", source, "-o", program, "-lm"], check=True
    )

    def pieces(rows, threads):
        return list(map(int, subprocess.check_output([program, str(rows), str(threads)]).split()))

    assert pieces(1, 2) == [25, 15, 5]  # pairs of panels, and key heads
    assert pieces(1, 16) == [50, 30, 15]  # panels, and heads
    assert pieces(8, 64) == [50, 30, 60]
    assert min(pieces(256, 64)) >= 64


@pytest.mark.skipif(not hasattr(os, "sched_getaffinity"), reason="no affinity")
def test_affinity_limits_the_threads():
    with mock.patch("os.sched_getaffinity", return_value={3}), mock.patch("torch.get_num_threads", return_value=8):
        assert interface.count_threads() == usable_cores() == 1
