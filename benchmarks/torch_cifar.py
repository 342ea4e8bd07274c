"""The time-to-accuracy baseline: `convnet` in PyTorch, with SGD and a one-cycle schedule."""

import json
from pathlib import Path

import numpy as np
import torch
import torch_networks
import tyro
from torch.nn import functional


def main(
    data: Path,
    /,
    epochs: int,
    learning_rate: float = 0.2,
    batch_size: int = 128,
    bfloat16: bool = False,
    validate: bool = False,
    seed: int = 0,
) -> None:
    """Trains on a CIFAR .npz with flips, and prints the test or validation accuracy."""
    torch.manual_seed(seed)
    with np.load(data) as arrays:
        x, y, x_eval, y_eval = (
            torch.from_numpy(arrays[name]) for name in ("x_train", "y_train", "x_test", "y_test")
        )
    if validate:
        x, y, x_eval, y_eval = x[:45_000], y[:45_000], x[45_000:], y[45_000:]
    model = torch_networks.create_network("convnet", 100)
    optimizer = torch.optim.SGD(model.parameters(), 0.1, 0.9, weight_decay=5e-4, nesterov=True)
    steps_per_epoch = len(x) // batch_size
    schedule = torch.optim.lr_scheduler.OneCycleLR(
        optimizer, learning_rate, epochs * steps_per_epoch
    )

    def compute_logits(images: torch.Tensor) -> torch.Tensor:
        with torch.autocast("cpu", enabled=bfloat16):
            return model((images.permute(0, 3, 1, 2) - 127.5) / 64).float()

    for _ in range(epochs):
        for indices in torch.randperm(len(x)).split(batch_size)[:steps_per_epoch]:
            images = x[indices]
            images[::2] = images[::2].flip(2)
            optimizer.zero_grad()
            functional.cross_entropy(compute_logits(images), y[indices].long()).backward()
            optimizer.step()
            schedule.step()
    model.eval()
    with torch.inference_mode():
        predicted = torch.cat([compute_logits(images).argmax(1) for images in x_eval.split(250)])
    print(json.dumps({"accuracy": float((predicted == y_eval).float().mean())}))


if __name__ == "__main__":
    tyro.cli(main)
