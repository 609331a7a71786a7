"""PyTorch's `checkpoint_sequential` on ResNet-50, as a ratio to its own plain step."""

import time

import numpy as np
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint_sequential


def unit(before, after, size, stride=1):
    return nn.Sequential(nn.Conv2d(before, after, size, stride, size // 2), nn.BatchNorm2d(after))


class Block(nn.Module):
    """As in Keras's `ResNet50`, the first convolution has the stride."""

    def __init__(self, before, width, stride):
        super().__init__()
        self.shortcut = nn.Identity() if before == 4 * width else unit(before, 4 * width, 1, stride)
        first, second = unit(before, width, 1, stride), unit(width, width, 3)
        self.body = nn.Sequential(
            first, nn.ReLU(True), second, nn.ReLU(True), unit(width, 4 * width, 1)
        )

    def forward(self, x):
        return torch.relu_(self.body(x) + self.shortcut(x))


def resnet50():
    parts, before = [nn.Sequential(unit(3, 64, 7, 2), nn.ReLU(True), nn.MaxPool2d(3, 2, 1))], 64
    for width, blocks in ((64, 3), (128, 4), (256, 6), (512, 3)):
        for block in range(blocks):
            parts.append(Block(before, width, 2 if width > 64 and not block else 1))
            before = 4 * width
    return nn.Sequential(
        *parts, nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(2048, 10))
    )


def main():
    model, x = resnet50(), torch.randn(16, 3, 128, 128)
    optimizer = torch.optim.SGD(model.parameters(), 0.01)

    def step(segments):
        y = checkpoint_sequential(model, segments, x, use_reentrant=False) if segments else model(x)
        y.softmax(-1)[:, 0].mean().backward()
        optimizer.step()
        optimizer.zero_grad()

    def seconds(segments):
        start = time.perf_counter()
        step(segments)
        return time.perf_counter() - start

    def peak(segments):
        with torch.profiler.profile(profile_memory=True) as profile:
            step(segments)
        events = [e for e in profile.profiler.kineto_results.events() if e.name() == "[memory]"]
        return (
            np.cumsum([e.nbytes() for e in sorted(events, key=lambda e: e.start_ns())]).max()
            / 2**20
        )

    choices = 0, 4, 9, 18
    times = np.array([[seconds(segments) for segments in choices] for _ in range(6)])[1:]
    peaks = list(map(peak, choices))
    print("\n| segments | MB | plain peak / this | plain time / this |\n| --- | --- | --- | --- |")
    for segments, megabytes, ratio in zip(choices, peaks, np.median(times[:, :1] / times, 0)):
        print(f"| {segments or '-'} | {megabytes:.0f} | {peaks[0] / megabytes:.1f} | {ratio:.2f} |")


if __name__ == "__main__":
    main()
