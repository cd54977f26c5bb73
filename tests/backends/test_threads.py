"""The kernel's threads."""

import os
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import torch

from selfspec.kernel import library
from selfspec.kernel.matrices import pack
from selfspec.system.cores import cgroup_cores, usable_cores


@pytest.mark.skipif(library.load_library() is None, reason="no C compiler")
def test_any_number_of_threads_and_callers_gives_the_same_bits():
    """More threads than cores lose their cores all the time, as on a busy machine."""
    torch.manual_seed(0)
    matrix, x = pack(torch.randn(700, 96).bfloat16()), torch.randn(5, 96)
    expected = matrix(x)
    for threads in (2, 7):
        with mock.patch.object(library, "count_threads", return_value=threads), ThreadPoolExecutor(3) as callers:
            assert all(callers.map(lambda _: torch.equal(matrix(x), expected), range(60)))


@pytest.mark.skipif(not hasattr(os, "sched_getaffinity"), reason="no affinity")
def test_affinity_limits_the_threads():
    with mock.patch("os.sched_getaffinity", return_value={3}), mock.patch("torch.get_num_threads", return_value=8):
        assert library.count_threads() == usable_cores() == 1


@pytest.mark.parametrize(
    ("listing", "files", "cores"),
    [
        ("0::/", {"cpu.max": "150000 100000"}, 2),
        ("0::/", {"cpu.max": "max 100000"}, None),
        ("0::/a/b", {"a/cpu.max": "300000 100000", "a/b/cpu.max": "800000 100000"}, 3),
        (
            "2:cpu,cpuacct:/x\n1:memory:/",
            {"cpu,cpuacct/cpu.cfs_quota_us": "50", "cpu,cpuacct/cpu.cfs_period_us": "99"},
            1,
        ),
        ("2:cpu:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, None),
    ],
)
def test_a_cgroups_quota_limits_them_too(tmp_path, listing, files, cores):
    for name, text in {"proc/self/cgroup": listing, **{f"sys/fs/cgroup/{n}": t for n, t in files.items()}}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    assert cgroup_cores(tmp_path) == cores
