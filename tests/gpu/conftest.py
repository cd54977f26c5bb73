"""`pytest -m gpu`. Nothing here downloads anything: heads are trained on the spot, on small random models."""

import pytest


@pytest.fixture(params=[pytest.param("cuda", marks=pytest.mark.gpu), "cpu"])
def device(request):
    """The CPU keeps these tests working where there is no GPU, with a stand-in for graphs."""
    return request.param
