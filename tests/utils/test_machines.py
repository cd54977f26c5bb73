"""Machines that are not ideal."""

import os
import subprocess
import sys
import textwrap
from pathlib import Path
from unittest import mock

import pytest
import torch

from selfspec.backends.cpu.backend import CpuBackend
from selfspec.backends.cpu.kernel import interface, library
from selfspec.model import SelfSpecModel
from tests import tiny
from tests.harness import assert_same, run


@pytest.fixture
def build(tmp_path, monkeypatch):
    if not library.load_library():
        pytest.skip("no C compiler")
    monkeypatch.setenv("SELFSPEC_CACHE", str(tmp_path))
    return lambda: library.build_library("-O0")


@pytest.mark.slow
@pytest.mark.parametrize("size", [0, 9000])
def test_a_kernel_that_was_cut_short_is_built_again(build, tmp_path, size):
    build()
    (path,) = tmp_path.glob("*.so")
    whole = path.read_bytes()
    path.unlink()  # this process has the old file mapped
    path.write_bytes(whole[:size])
    assert build().panel_width()
    assert path.read_bytes() == whole


@pytest.mark.slow
def test_the_kernel_is_kept_for_each_compiler_and_libc(build, tmp_path, monkeypatch):
    build()
    with mock.patch("platform.libc_ver", return_value=("musl", "1.2")):
        build()
    (other := tmp_path / "cc").write_text('#!/bin/sh\n[ "$1" = --version ] && echo other || exec gcc "$@"\n')
    other.chmod(0o755)
    for compiler in (other, f"{other} -g", tmp_path / "none"):  # a machine with no compiler takes what is there
        monkeypatch.setenv("CC", str(compiler))
        build()
    assert len(list(tmp_path.glob("*.so"))) == 4


@pytest.mark.parametrize("home", [RuntimeError("Could not determine home directory."), [Path(os.devnull)] * 99])
def test_no_home_folder(build, model_folder, monkeypatch, home, caplog):
    with mock.patch.object(Path, "home", side_effect=home):
        assert SelfSpecModel.from_pretrained(model_folder)
        monkeypatch.delenv("SELFSPEC_CACHE")
        monkeypatch.delenv("XDG_CACHE_HOME", raising=False)
        assert build().panel_width()
        assert SelfSpecModel.from_pretrained(model_folder)
    assert "Set SELFSPEC_CACHE" in caplog.text


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64])
def test_torchs_default_dtype_changes_nothing(model_folder, adapter_folder, tmp_path, dtype):
    call = {"max_new_tokens": 20, "do_sample": True, "output_scores": True, "speculation": "tree"}
    expected, *_ = run(SelfSpecModel.from_pretrained(adapter_folder, device="cpu"), tiny.prompts(30), **call)
    head = tiny.train_adapter(model_folder, tmp_path / "plain", 64) / "exit-1/adapter_model.safetensors"
    torch.set_default_dtype(dtype)
    try:
        model = SelfSpecModel.from_pretrained(adapter_folder, device="cpu")
        output, *_ = run(model, tiny.prompts(30), **call)
        again = tiny.train_adapter(model_folder, tmp_path / "again", 64) / "exit-1/adapter_model.safetensors"
    finally:
        torch.set_default_dtype(torch.float32)
    assert isinstance(model._runtime.backend, CpuBackend) == bool(library.load_library())
    assert torch.equal(torch.cat(output.scores), torch.cat(expected.scores))
    assert again.read_bytes() == head.read_bytes()
    assert_same(tiny.make_model(), model, tiny.prompts(9), max_new_tokens=5)


@pytest.mark.parametrize(
    "tensor", [torch.ones(4).bfloat16(), torch.ones(8)[::2], torch.ones(3), torch.ones(4, device="meta")]
)
def test_no_other_tensor_reaches_c(tensor):
    with pytest.raises(RuntimeError, match="needs dense"):
        interface.pointer(tensor, (4,))


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="forks, and limits the size of files")
def test_a_fork_during_a_call_and_a_full_disk(adapter_folder, tmp_path):
    code = f"""
    import os, resource, signal, threading, pytest, torch
    from selfspec import SelfSpecModel
    from selfspec.cli import main

    torch.set_num_threads(2)
    model, ids = SelfSpecModel.from_pretrained({str(adapter_folder)!r}, device="cpu"), torch.ones(1, 40).long()
    expected, inside, forked = model.generate(ids, max_new_tokens=9), threading.Event(), threading.Event()

    def wait(ids, scores):
        inside.set()
        forked.wait()
        return scores

    thread = threading.Thread(target=lambda: model.generate(ids, max_new_tokens=2, logits_processor=[wait]))
    thread.start()
    inside.wait()
    if not (child := os.fork()):
        signal.alarm(60)
        os._exit(not torch.equal(model.generate(ids, max_new_tokens=9), expected))
    forked.set()
    thread.join()
    assert os.waitpid(child, 0)[1] == 0

    for limit in (300, 60_000):  # the second lets the head through, and stops the model
        resource.setrlimit(resource.RLIMIT_FSIZE, (limit, -1))
        with pytest.raises(SystemExit):
            main(["export", "served", "--model", {str(adapter_folder)!r}])
    """
    command, environment = [sys.executable, "-c", textwrap.dedent(code)], os.environ | {"OMP_NUM_THREADS": "2"}
    done = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert done.stderr.count("Cannot write served") == 2
    assert not list(tmp_path.iterdir())


def test_a_failed_build_shows_its_cause(tmp_path, monkeypatch, caplog):
    said = ["warning: unused"] * 40 + ["kernel.c:1: fatal error: math.h: No such file", *["note"] * 40, "1 error."]
    (compiler := tmp_path / "cc").write_text(
        '#!/bin/sh\n[ "$1" = --version ] && exit\necho "{}" >&2\nexit 1\n'.format("\n".join(said))
    )
    compiler.chmod(0o755)
    monkeypatch.delenv("SELFSPEC_KERNEL", raising=False)
    monkeypatch.setattr("selfspec.backends.cpu.kernel.building.compilers", lambda: [[str(compiler)], ["false"]])
    assert library.load_library.__wrapped__() is None
    assert "math.h: No such file" in caplog.text and "\nfalse: " in caplog.text and '".[zig]"' in caplog.text
    assert len(caplog.text.splitlines()) < 20


def test_windows_is_told_what_can_help(monkeypatch, caplog):
    monkeypatch.delenv("SELFSPEC_KERNEL", raising=False)
    with mock.patch.object(library, "sys", platform="win32"):
        assert library.load_library.__wrapped__() is None
    assert "WSL" in caplog.text and "gcc" not in caplog.text


@pytest.mark.parametrize("before", ["", "gc.disable()", "gc.freeze()"])
def test_importing_leaves_the_collector_as_the_program_set_it(before):
    state = "(gc.isenabled(), gc.get_freeze_count() > 1000)"
    code = f"import gc\n{before}\nstate = {state}\nfrom selfspec import SelfSpecModel\nassert {state} == state"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
