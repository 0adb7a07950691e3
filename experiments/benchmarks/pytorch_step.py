"""ViT-Tiny, ResNet-18 and a training step with ED, as a user of PyTorch would write them."""

from collections.abc import Callable

import torch
from torch import nn

from . import head

_CLASSES, _SIDE, _NODES, _DEGREE = 10, 32, 4, 3


class ViTTiny(nn.Module):
    def __init__(self, width: int = 192, patch_size: int = 4) -> None:
        super().__init__()
        self.patches = nn.Conv2d(3, width, patch_size, patch_size)
        self.token = nn.Parameter(torch.zeros(1, 1, width))
        self.positions = nn.Parameter(0.02 * torch.randn((_SIDE // patch_size) ** 2 + 1, width))
        options = dict(dropout=0.0, activation="gelu", batch_first=True, norm_first=True)
        blocks = [nn.TransformerEncoderLayer(width, 3, 4 * width, **options) for _ in range(12)]
        self.blocks = nn.Sequential(*blocks)
        self.head = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, _CLASSES))

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        patches = self.patches(images).flatten(2).mT
        tokens = torch.cat([self.token.expand(len(images), -1, -1), patches], dim=1)
        return self.head(self.blocks(tokens + self.positions)[:, 0])


def _convolution(inputs: int, outputs: int, side: int, stride: int) -> nn.Module:
    layer = nn.Conv2d(inputs, outputs, side, stride, side // 2, bias=False)
    return nn.Sequential(layer, nn.BatchNorm2d(outputs))


class _ResidualBlock(nn.Module):
    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        stride = outputs // inputs
        self.branch = nn.Sequential(
            _convolution(inputs, outputs, 3, stride),
            nn.ReLU(),
            _convolution(outputs, outputs, 3, 1),
        )
        self.shortcut = nn.Identity() if stride == 1 else _convolution(inputs, outputs, 1, stride)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return torch.relu(self.branch(x) + self.shortcut(x))


def resnet18() -> nn.Module:
    widths = [64, 64, 64, 128, 128, 256, 256, 512, 512]
    blocks = map(_ResidualBlock, widths[:-1], widths[1:])
    top = nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(widths[-1], _CLASSES)
    return nn.Sequential(_convolution(3, widths[0], 3, 1), nn.ReLU(), *blocks, *top)


def _penalty(model: nn.Module, images: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
    """ED with anchors, on one path for each two examples."""
    first, second = torch.randperm(len(images), device=images.device).reshape(2, -1)
    offsets = torch.rand(len(first), _NODES, device=images.device)
    thetas = (torch.arange(_NODES, device=images.device) + offsets) * torch.pi / _NODES
    alphas = (1 - torch.cos(thetas)) / 2
    alphas[:, 0], alphas[:, -1] = 0, 1
    shares = alphas[:, 1:-1, None, None, None]
    points = torch.lerp(images[second, None], images[first, None], shares)
    inner = model(points.flatten(0, 1)).softmax(-1).unflatten(0, points.shape[:2])
    ends = nn.functional.one_hot(labels, _CLASSES).float()
    outputs = torch.cat([ends[second, None], inner, ends[first, None]], dim=1)
    return head.torch_ed(_DEGREE, alphas, outputs)


def ed_step(model: nn.Module, batch_size: int) -> Callable[[], float]:
    """Returns a function that takes one step of AdamW on a random batch."""
    device = head.torch_device()
    model = model.to(device)
    images = torch.randn(batch_size, 3, _SIDE, _SIDE, device=device)
    labels = torch.randint(_CLASSES, (batch_size,), device=device)
    # The rate is low, because an SVD's gradient is not finite once the batch is learnt by heart.
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-6)

    def step() -> float:
        loss = nn.functional.cross_entropy(model(images), labels) + _penalty(model, images, labels)
        optimizer.zero_grad()
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        return loss.item()

    return step
