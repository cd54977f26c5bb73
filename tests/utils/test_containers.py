"""A container's limits on cores and memory."""

from unittest import mock

import pytest
import torch

from selfspec.utils import machine
from selfspec.utils import machine as cores
from selfspec.utils.machine import cgroup_cores, cgroup_memory


def lay_out(root, listing, files):
    for name, text in {"proc/self/cgroup": listing, **{f"sys/fs/cgroup/{n}": t for n, t in files.items()}}.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(f"{text}\n")
    return root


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
    assert cgroup_cores(lay_out(tmp_path, listing, files)) == cores


@pytest.mark.parametrize(
    ("listing", "files", "room"),
    [
        ("0::/", {"memory.max": 900, "memory.current": 500, "memory.stat": "anon 300\ninactive_file 200"}, 600),
        ("0::/", {"memory.max": "max", "memory.high": "max", "memory.current": 500}, None),
        ("0::/", {"memory.max": 900, "memory.high": 400, "memory.current": 500}, 0),
        (
            "0::/a/b",
            {"a/memory.max": 900, "a/memory.current": 800, "a/b/memory.max": 500, "a/b/memory.current": 1},
            100,
        ),
        (
            "2:cpu:/\n1:memory:/docker/x\n0::/",
            {
                "memory/memory.limit_in_bytes": 900,
                "memory/memory.usage_in_bytes": 500,
                "memory/memory.stat": "active_file 1\ntotal_active_file 50\ntotal_inactive_file 20",
            },
            470,
        ),
    ],
)
def test_the_memory_left_under_a_limit(tmp_path, listing, files, room):
    assert cgroup_memory(lay_out(tmp_path, listing, files)) == room


@pytest.mark.parametrize(("room", "free"), [(None, 700), (0, 0), (300, 300), (1 << 63, 700)])
def test_free_memory_heeds_it(room, free):
    with mock.patch.object(machine, "cgroup_memory", return_value=room), mock.patch("psutil.virtual_memory") as host:
        host.return_value.available = 700
        assert machine.free_memory(torch.device("cpu")) == free


@pytest.mark.parametrize(("threads", "chosen", "calls"), [(64, "", [mock.call(2)]), (64, "64", []), (1, "", [])])
def test_pytorchs_threads_fit_the_quota_unless_they_were_chosen(monkeypatch, threads, chosen, calls):
    monkeypatch.setenv("OMP_NUM_THREADS", chosen)
    monkeypatch.delenv("MKL_NUM_THREADS", raising=False)
    monkeypatch.setattr(cores, "usable_cores", lambda: 2)
    with mock.patch("torch.get_num_threads", return_value=threads), mock.patch("torch.set_num_threads") as set_threads:
        cores.fit_threads.__wrapped__()
    assert set_threads.call_args_list == calls
