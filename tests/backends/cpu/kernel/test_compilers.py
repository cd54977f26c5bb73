"""Every compiler and CPU gives what this machine's kernel gives, which the other tests hold to stock."""

import importlib.util
import platform
import shutil
import subprocess
from pathlib import Path

import pytest
import torch
from transformers import AutoModelForCausalLM

from selfspec.backends.cpu.backend import CpuBackend
from selfspec.backends.cpu.kernel import building
from selfspec.backends.cpu.kernel.building import FLAGS, NATIVE, SOURCES, ZIG, compilers
from selfspec.backends.cpu.kernel.library import load_library
from selfspec.model import SelfSpecModel
from tests import tiny
from tests.harness import assert_same

pytestmark = [pytest.mark.slow, pytest.mark.skipif(load_library() is None, reason="no C compiler")]
needs_zig = pytest.mark.skipif(not importlib.util.find_spec("ziglang"), reason="no ziglang")
EXERCISE = Path(__file__).with_name("exercise.c")
ARM = "aarch64-linux-gnu-gcc"
PRETEND = ["-march=haswell", "-O0", "-Wno-psabi", "-include", EXERCISE.with_name("pretend_amx.h")]
BUILDS = {
    "clang": ("clang", [NATIVE], []),
    "AVX-512 and AMX": ("gcc", PRETEND, []),
    "NEON": (ARM, ["-static", "-march=armv8-a"], ["qemu-aarch64", "-cpu", "cortex-a53"]),
    "NEON with dot products": (ARM, ["-static", "-march=armv8.2-a+dotprod"], ["qemu-aarch64", "-cpu", "max"]),
}


def exercise(folder, compiler, flags, emulator=()):
    program = folder / "exercise"
    subprocess.run([*compiler, *FLAGS, *flags, f"-I{SOURCES}", EXERCISE, "-o", program, "-lm"], check=True)
    lines = subprocess.run([*emulator, program], check=True, capture_output=True, text=True).stdout
    return [(what, int(form), torch.tensor([*map(float, x)])) for what, form, *x in map(str.split, lines.splitlines())]


@pytest.fixture(scope="module")
def expected(tmp_path_factory):
    return exercise(tmp_path_factory.mktemp("native"), compilers()[0], [NATIVE, "-O0"])


@pytest.mark.parametrize("build", BUILDS)
def test_the_results_agree(tmp_path, request, build):
    compiler, flags, emulator = BUILDS[build]
    if missing := [program for program in (compiler, *emulator[:1]) if not shutil.which(program)]:
        pytest.skip(f"no {missing[0]}")
    if "AMX" in build and platform.machine() != "x86_64":
        pytest.skip("no x86")
    results, first_rows = exercise(tmp_path, [compiler], flags, emulator), {}
    for (what, form, ours), (*_, theirs) in zip(results, request.getfixturevalue("expected"), strict=True):
        # A last bit can round a weight or an input the other way.
        tolerance = {load_library().INT8: 2e-3, load_library().INT4: 5e-2}.get(form, 1e-5)
        tolerance = max(tolerance, 1e-2) if what == "rounded" else tolerance
        assert (ours - theirs).norm() < tolerance * theirs.norm(), (what, form)
        if what == "first-row":
            assert torch.equal(ours, first_rows.setdefault(form, ours))


@needs_zig
def test_zig_serves_where_there_is_no_other_compiler(tmp_path, monkeypatch, request):
    folder = tiny.save_model(tmp_path / "model", dtype=torch.bfloat16)
    monkeypatch.setenv("SELFSPEC_CACHE", str(tmp_path))
    monkeypatch.delenv("CC", raising=False)
    monkeypatch.setenv("PATH", "")
    load_library.cache_clear()
    request.addfinalizer(load_library.cache_clear)
    assert building.compilers() == [ZIG]
    model = SelfSpecModel.from_pretrained(folder)
    assert isinstance(model._runtime.backend, CpuBackend)
    assert_same(
        AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32), model, tiny.prompts(20), max_new_tokens=30
    )


@needs_zig
def test_it_links_for_macos_on_arm(tmp_path):
    target = ["-target", "aarch64-macos", "-mcpu=apple_m1", "-shared", "-fPIC"]
    subprocess.run([*ZIG, *FLAGS, *target, SOURCES / "kernel.c", "-o", tmp_path / "kernel.dylib", "-lm"], check=True)
    assert (tmp_path / "kernel.dylib").read_bytes()[:8] == bytes.fromhex("cffaedfe 0c000001")  # Mach-O, for arm64
