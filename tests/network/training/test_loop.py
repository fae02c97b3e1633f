import pytest
import torch

from isostain.network.training.loop import optimize_network


def test_optimization_converges_and_skips_non_finite_gradients():
    network, steps = torch.nn.Linear(1, 1, bias=False), []
    scheduler = torch.optim.lr_scheduler.LambdaLR(torch.optim.SGD(network.parameters(), 0.2), lambda _: 1)

    def compute_losses():
        target = torch.nan if len(steps) == 5 else 3
        return {"error": (network.weight - target).square().sum(), "decay": network.weight.square().sum()}

    optimize_network(network, compute_losses, [scheduler], 20, on_step=lambda step, _: steps.append(step))
    assert network.weight.item() == pytest.approx(1.5, abs=1e-4)
    assert steps == list(range(1, 21))
