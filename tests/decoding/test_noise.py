import pytest
import torch

from selfspec.decoding import text


@pytest.mark.parametrize("size", [1, 15, 49152])
@pytest.mark.parametrize("shortcut", [True, False])
def test_the_noise_is_torchs_own(size, shortcut, monkeypatch):
    if not shortcut:
        monkeypatch.setattr(text, "_uniform_gives_the_same", lambda: False)
    torch.manual_seed(size)
    expected = [torch.empty(size).exponential_() for _ in range(3)]
    torch.manual_seed(size)
    assert all(torch.equal(text.exponential(size, torch.device("cpu")), vector) for vector in expected)
