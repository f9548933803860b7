"""Fine-tunes a frozen model with LoRA, so that only its small adapters are trained and sent.

    python examples/lora.py

The model is pretrained here in a moment, on made-up sensors. The devices' sensors are mounted at
another angle, which the adapters learn to make up for. No optimizer or rate is set.
"""

import copy

import torch
from torch import Tensor, nn

import fedmq

torch.manual_seed(0)
centres, turn = torch.randn(4, 32), torch.linalg.qr(torch.randn(32, 32)).Q


def readings(count: int, mounting: Tensor) -> tuple[Tensor, Tensor]:
    labels = torch.randint(4, (count,))
    return (centres[labels] + torch.randn(count, 32)) @ mounting, labels


class LoRA(nn.Module):
    """A frozen layer, plus a trained product of low rank that starts at zero."""

    def __init__(self, layer: nn.Linear, rank: int = 4) -> None:
        super().__init__()
        self.layer = layer
        self.down = nn.Linear(layer.in_features, rank, bias=False)
        self.up = nn.Linear(rank, layer.out_features, bias=False)
        nn.init.zeros_(self.up.weight)

    def forward(self, x: Tensor) -> Tensor:
        adapted: Tensor = self.layer(x) + self.up(self.down(x))
        return adapted


base = nn.Sequential(nn.Linear(32, 128), nn.ReLU(), nn.Linear(128, 4))
inputs, labels = readings(400, torch.eye(32))
optimizer = torch.optim.Adam(base.parameters(), 0.01)
for _ in range(20):
    optimizer.zero_grad()
    torch.autograd.backward(nn.functional.cross_entropy(base(inputs), labels))
    optimizer.step()


def adapted() -> nn.Module:
    first, *rest = copy.deepcopy(base).requires_grad_(False)
    assert isinstance(first, nn.Linear)
    return nn.Sequential(LoRA(first), *rest)


validation, test, *devices = (readings(300, turn) for _ in range(5))
result = fedmq.simulate(fedmq.Task(adapted), clients=devices, validation=validation, rounds=8)
before, after = ((m(test[0]).argmax(1) == test[1]).float().mean() for m in (base, result.model))
print(f"Accuracy on the devices' sensors before: {before:.0%}; after: {after:.0%}")
