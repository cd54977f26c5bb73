"""The kernel's threads."""

import os
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import torch

from selfspec.backends.cpu.kernel import interface, library, matrices
from selfspec.backends.cpu.kernel.matrices import pack
from selfspec.utils.machine import usable_cores


@pytest.mark.skipif(library.load_library() is None, reason="no C compiler")
def test_any_number_of_threads_and_callers_gives_the_same_bits():
    """More threads than cores lose their cores all the time, as on a busy machine."""
    torch.manual_seed(0)
    matrix, x = pack(torch.randn(700, 96).bfloat16()), torch.randn(5, 96)
    expected = matrix(x)
    for threads in (2, 7):
        with mock.patch.object(matrices, "count_threads", return_value=threads), ThreadPoolExecutor(3) as callers:
            assert all(callers.map(lambda _: torch.equal(matrix(x), expected), range(60)))


@pytest.mark.skipif(not hasattr(os, "sched_getaffinity"), reason="no affinity")
def test_affinity_limits_the_threads():
    with mock.patch("os.sched_getaffinity", return_value={3}), mock.patch("torch.get_num_threads", return_value=8):
        assert interface.count_threads() == usable_cores() == 1
