import pytest
from transformers import AutoModelForCausalLM

from selfspec import SelfSpecModel
from tests import replay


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
