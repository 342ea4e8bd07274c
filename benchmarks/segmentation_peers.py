"""The PyTorch baselines of segmentation.py.

python segmentation_peers.py {probe,unet} DIRECTORY [--seconds S] [--cpu-time] [--learning-rate R]
DIRECTORY has classes.txt, and images/ and masks/ in train/ and val/. Prints JSON with the IoUs.
"""

import argparse
import json
import math
import time
from collections.abc import Callable
from pathlib import Path

START_TIME = time.perf_counter()

import numpy as np  # noqa: E402
import torch  # noqa: E402
from PIL import Image  # noqa: E402
from torch.nn import functional  # noqa: E402

IGNORED_LABEL = 255
BATCH_SIZE, PATCH_SIZE = 4, 14
MEAN, STD = torch.tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])[..., None, None]

Model = Callable[[torch.Tensor], torch.Tensor]


def read_split(directory: Path) -> tuple[torch.Tensor, torch.Tensor]:
    paths = sorted((directory / "images").iterdir())
    images = np.stack([Image.open(path).convert("RGB") for path in paths])
    masks = np.stack([Image.open(directory / "masks" / f"{path.stem}.png") for path in paths])
    return (torch.tensor(images).permute(0, 3, 1, 2) / 255 - MEAN) / STD, torch.tensor(masks)


def compute_class_weights(masks: torch.Tensor, class_count: int) -> torch.Tensor:
    """Returns ENet's class weights, which `fvr train` uses too."""
    counts = masks.flatten().bincount(minlength=256)[:class_count]
    return 1 / torch.log(1.02 + counts / counts.sum())


@torch.inference_mode()
def compute_class_iou(
    model: Model, inputs: torch.Tensor, masks: torch.Tensor, class_count: int
) -> torch.Tensor:
    confusion = torch.zeros(class_count**2)
    for batch, labels in zip(inputs.split(BATCH_SIZE), masks.split(BATCH_SIZE), strict=True):
        logits = functional.interpolate(model(batch), masks.shape[1:], mode="bilinear")
        pairs = labels.long() * class_count + logits.max(dim=1).indices
        confusion += pairs[labels != IGNORED_LABEL].bincount(minlength=class_count**2)
    confusion = confusion.reshape(class_count, class_count)
    return confusion.diag() / (confusion.sum(0) + confusion.sum(1) - confusion.diag())


def fit_linear_layer(tokens: torch.Tensor, masks: torch.Tensor, weights: torch.Tensor) -> Model:
    """Fits logistic regression to the class frequencies within each patch."""
    frequencies = [
        functional.adaptive_avg_pool2d((masks == label).float(), tokens.shape[2:])
        for label in range(len(weights))
    ]
    targets = torch.stack(frequencies, dim=-1).flatten(0, 2) * weights
    rows = tokens.movedim(1, -1).flatten(0, 2)
    layer = torch.nn.Linear(rows.shape[1], len(weights))
    optimizer = torch.optim.LBFGS(layer.parameters(), max_iter=50, line_search_fn="strong_wolfe")

    def compute_loss() -> torch.Tensor:
        optimizer.zero_grad()
        loss = -(targets * layer(rows).log_softmax(dim=1)).sum() / targets.sum()
        loss = loss + 10 * layer.weight.square().sum() / len(rows)
        loss.backward()
        return loss

    optimizer.step(compute_loss)
    return lambda batch: layer(batch.movedim(1, -1)).movedim(-1, 1)


def train_probe(images: torch.Tensor, masks: torch.Tensor, class_count: int) -> Model:
    """Fits a linear layer on frozen DINOv2-small patch tokens, at the images' own resolution.

    The last fifth of the images decides whether the classes are weighted.
    """
    import transformers

    dino = transformers.AutoModel.from_pretrained("facebook/dinov2-small").eval()
    grid = [round(side / PATCH_SIZE) for side in images.shape[2:]]

    @torch.no_grad()
    def compute_tokens(batch: torch.Tensor) -> torch.Tensor:
        batch = functional.interpolate(batch, [PATCH_SIZE * n for n in grid], mode="bilinear")
        return dino(batch).last_hidden_state[:, 1:].unflatten(1, grid).movedim(-1, 1)

    tokens = torch.cat([compute_tokens(batch) for batch in images.split(BATCH_SIZE)])
    count = len(images) * 4 // 5

    def score_weights(weights: torch.Tensor) -> float:
        layer = fit_linear_layer(tokens[:count], masks[:count], weights)
        return compute_class_iou(layer, tokens[count:], masks[count:], class_count).nanmean().item()

    candidates = torch.ones(class_count), compute_class_weights(masks, class_count)
    layer = fit_linear_layer(tokens, masks, max(candidates, key=score_weights))
    return lambda batch: layer(compute_tokens(batch))


def train_unet(
    images: torch.Tensor, masks: torch.Tensor, class_count: int, options: argparse.Namespace
) -> Model:
    """Trains a U-Net on a pretrained ResNet-18, until the process has run `options.seconds`."""
    import segmentation_models_pytorch as smp

    def get_elapsed_seconds() -> float:
        return time.process_time() if options.cpu_time else time.perf_counter() - START_TIME

    widths = [options.decoder_width // 2**level for level in range(5)]
    unet = smp.Unet(
        "tu-resnet18", encoder_weights=True, decoder_channels=widths, classes=class_count
    )
    unet = unet.to(memory_format=torch.channels_last)
    height, width = images.shape[2:]

    def compute_logits(batch: torch.Tensor) -> torch.Tensor:
        batch = functional.pad(batch, (0, -width % 32, 0, -height % 32))
        return unet(batch.contiguous(memory_format=torch.channels_last))[..., :height, :width]

    optimizer = torch.optim.AdamW(unet.parameters(), weight_decay=0.05, fused=True)
    weights, start = compute_class_weights(masks, class_count), get_elapsed_seconds()
    batches: list[torch.Tensor] = []
    while (progress := (get_elapsed_seconds() - start) / (options.seconds - start)) < 1:
        factor = min(progress / 0.05, 1) * (1 + math.cos(math.pi * progress)) / 2
        optimizer.param_groups[0]["lr"] = options.learning_rate * factor
        batches = batches or list(torch.randperm(len(images)).split(BATCH_SIZE))
        rows = batches.pop()
        batch, labels = images[rows], masks[rows].long()
        if torch.rand(()) < 0.5:
            batch, labels = batch.flip(-1), labels.flip(-1)
        logits = compute_logits(batch)
        functional.cross_entropy(logits, labels, weights, ignore_index=IGNORED_LABEL).backward()
        optimizer.step()
        optimizer.zero_grad()
    unet.eval()
    return compute_logits


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", choices=["probe", "unet"])
    parser.add_argument("directory", type=Path)
    parser.add_argument("--seconds", type=float, default=300)
    parser.add_argument("--cpu-time", action="store_true")
    parser.add_argument("--learning-rate", type=float, default=2e-3)
    parser.add_argument("--decoder-width", type=int, default=256)
    options = parser.parse_args()
    torch.manual_seed(0)
    class_names = (options.directory / "classes.txt").read_text("utf-8").split()
    train = *read_split(options.directory / "train"), len(class_names)
    model = train_probe(*train) if options.model == "probe" else train_unet(*train, options)
    class_iou = compute_class_iou(model, *read_split(options.directory / "val"), len(class_names))
    iou_by_name = dict(zip(class_names, class_iou.tolist(), strict=True))
    print(json.dumps({"miou": class_iou.nanmean().item(), "class_iou": iou_by_name}))


if __name__ == "__main__":
    main()
