import gc
import itertools
import os
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from transformers import AutoModelForCausalLM

from selfspec.drafting.costs import Costs
from selfspec.model import SelfSpecModel
from selfspec.runtime.tuning import measure_costs
from tests import replay, tiny

GPU_TESTS = Path(__file__).parent / "gpu"
WITH_EVERY_PART = {"exit_layers": [1, 2], "draft_layer": True}
STEADY_COSTS = Costs(tokens=[1, 8, 16], passes=[2e-3, 2.1e-3, 4e-3], reading=0, attending=0, head=2e-4, layer=1e-4)


def pytest_configure(config):
    if config.option.markexpr != "gpu":
        from hypothesis import HealthCheck, settings

        seeded = {"derandomize": True, "deadline": None, "database": None, "suppress_health_check": list(HealthCheck)}
        settings.register_profile("seeded", **seeded)
        settings.load_profile("seeded")


def pytest_ignore_collect(collection_path, config):
    """`pytest -m gpu` must run on a machine that lacks what the other tests import."""
    is_on_the_way = collection_path.is_relative_to(GPU_TESTS) or GPU_TESTS.is_relative_to(collection_path)
    return (config.option.markexpr == "gpu" and not is_on_the_way) or None


@pytest.hookimpl(tryfirst=True)  # before `-m` reads the marks
def pytest_collection_modifyitems(items):
    for item in items:
        if item.get_closest_marker("real"):
            item.add_marker(pytest.mark.slow)
        if item.get_closest_marker("gpu") and not torch.cuda.is_available():
            item.add_marker(pytest.mark.skip(reason="no CUDA device"))


def pytest_collection_finish():
    """The imported libraries hold a million objects, which every full collection would walk again."""
    gc.freeze()
    gc.set_threshold(20_000)


def pytest_unconfigure():
    gc.unfreeze()  # or extension modules report their frozen objects as leaks


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    """Tests must neither read nor replace what `selfspec tune` stored for this machine."""
    os.environ["SELFSPEC_CACHE"] = str(tmp_path_factory.mktemp("cache"))
    os.environ["HF_HUB_DISABLE_PROGRESS_BARS"] = "1"
    torch.set_num_threads(1)  # tiny models only wait for a second thread


@pytest.fixture(scope="session", autouse=True)
def plans_ignore_the_clock():
    """Timings choose the exit and the trees, and so would make tests pass or fail by the machine's load."""

    def steady_costs(backend, loader, repeats):
        measured = measure_costs(backend, loader, 1)  # measuring must still work on every model
        return STEADY_COSTS if backend.parts.device.type == "cpu" else measured

    with (
        mock.patch("selfspec.runtime.tuning.measure_costs", steady_costs),
        mock.patch("selfspec.decoding.decoder.time", SimpleNamespace(perf_counter=itertools.repeat(0.0).__next__)),
    ):
        yield


@pytest.fixture(scope="session")
def model_folder(tmp_path_factory):
    return tiny.save_model(tmp_path_factory.mktemp("llama"))


@pytest.fixture(scope="session")
def adapter_folder(tmp_path_factory, model_folder):
    return tiny.train_adapter(model_folder, tmp_path_factory.mktemp("adapter"), tokens=6000, **WITH_EVERY_PART)


@pytest.fixture(scope="session")
def eagle3_folder(tmp_path_factory, model_folder):
    settings = {"head": "eagle3", "rank": None, "vocabulary": 100}
    return tiny.train_adapter(model_folder, tmp_path_factory.mktemp("eagle3"), tokens=1500, **settings)


@pytest.fixture
def cli(capsys):
    """Runs a command in this process, and returns its exit status, stdout and stderr."""
    from selfspec.cli import main

    def run(*arguments):
        capsys.readouterr()
        with pytest.raises(SystemExit) as exit:
            main([str(argument) for argument in arguments])
        return exit.value.code or 0, *capsys.readouterr()

    return run


@pytest.fixture(scope="session")
def base(model_folder):
    return AutoModelForCausalLM.from_pretrained(model_folder)


@pytest.fixture(scope="session")
def native(base, adapter_folder):
    return SelfSpecModel.from_model(base, adapter_folder)


@pytest.fixture(scope="session")
def fused(adapter_folder):
    return SelfSpecModel.from_pretrained(adapter_folder, device="cpu")


@pytest.fixture(scope="session")
def graphed(base, adapter_folder):
    return replay.wrap(base, adapter_folder)


@pytest.fixture(scope="session", params=["native", "fused", pytest.param("graphed", marks=pytest.mark.slow)])
def model(request):
    return request.getfixturevalue(request.param)
