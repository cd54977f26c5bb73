import torch

from selfspec.heads.learning.optimizer import Learned, Muon, usual_damping, whiten, whiten_into


def test_the_triangular_whitener_gives_the_steps_of_the_symmetric_one():
    torch.manual_seed(0)
    inputs = torch.randn(500, 48) * torch.logspace(1, -2, 48) @ torch.randn(48, 48)
    squares, gradient = inputs.T @ inputs / inputs.square().sum() * 48, torch.randn(16, 48)
    symmetric, triangular = whiten(squares.double(), 500).float(), torch.empty(48, 48)
    whiten_into(triangular, squares, usual_damping(squares, 500))
    weights = [torch.zeros(16, 48), torch.zeros(16, 48)]
    for weight, whitener in zip(weights, (symmetric, triangular), strict=True):
        Muon([Learned(weight, 1.0, whitener)], torch.float32).step([gradient], 1.0)
    assert weights[0].norm() > 1
    torch.testing.assert_close(*weights, atol=1e-4, rtol=1e-3)
