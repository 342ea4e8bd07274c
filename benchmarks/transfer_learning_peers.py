"""The PyTorch baselines of transfer_learning.py.

python transfer_learning_peers.py {probe,resnet} LIST.csv [LEARNING_RATE]
Prints JSON with the predicted test labels and, for cleanlab, an issue score per training label.
"""

import csv
import json
import math
import sys
import time
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from sklearn.linear_model import LogisticRegression, LogisticRegressionCV
from sklearn.model_selection import cross_val_predict, train_test_split
from torchvision.transforms import v2

LEARNING_RATES = (1e-3, 3e-3)
EPOCHS, MIN_STEPS, BATCH_SIZE = 8, 100, 16
AUTOCAST = torch.autocast("cpu", enabled=torch.cpu._is_avx512_bf16_supported())
AS_TENSOR = v2.Compose(
    [
        v2.ToImage(),
        v2.ToDtype(torch.float32, scale=True),
        v2.Normalize([0.485, 0.456, 0.406], [0.229, 0.224, 0.225]),
    ]
)
AUGMENT = v2.Compose([v2.RandomResizedCrop(224, (0.35, 1)), v2.RandomHorizontalFlip(), AS_TENSOR])


def crop_center(image: Image.Image) -> torch.Tensor:
    return AS_TENSOR(v2.CenterCrop(224)(v2.Resize(min(max(min(image.size), 224), 256))(image)))


def compute_outputs(model: Any, images: list[Image.Image]) -> np.ndarray:
    with torch.inference_mode(), AUTOCAST:
        batches = (
            torch.stack([*map(crop_center, images[start : start + 8])])
            for start in range(0, len(images), 8)
        )
        return torch.cat([model(batch).float() for batch in batches]).numpy()


def run_linear_probe(
    train: list[Image.Image], y: np.ndarray, test: list[Image.Image]
) -> dict[str, Any]:
    """Fits logistic regression on frozen DINOv2-small features, without and with cleanlab."""
    import transformers

    dino = transformers.AutoModel.from_pretrained("facebook/dinov2-small").eval()
    x, x_test = (
        compute_outputs(lambda batch: dino(batch).pooler_output, images) for images in (train, test)
    )
    classifier = LogisticRegressionCV(
        alphas=np.logspace(4, -1, 6), scoring="neg_log_loss", max_iter=300
    )
    predicted = classifier.fit(x, y).predict(x_test).tolist()
    start = time.perf_counter()
    from cleanlab.classification import CleanLearning

    model = LogisticRegression(alpha=np.ravel(classifier.alpha_)[0], max_iter=300)
    probabilities = cross_val_predict(model, x, y, method="predict_proba")
    clean = CleanLearning(model, seed=0, find_label_issues_kwargs={"n_jobs": 1})
    clean.fit(x, y, pred_probs=probabilities)
    return {
        "predicted": predicted,
        "cleaned": clean.predict(x_test).tolist(),
        "issue_scores": (1 - clean.get_label_issues()["label_quality"]).tolist(),
        "cleanlab_seconds": time.perf_counter() - start,
    }


def train_resnet(images: list[Image.Image], y: np.ndarray, rate: float) -> Any:
    import timm

    torch.manual_seed(0)
    model = timm.create_model("resnet18.a1_in1k", pretrained=True, num_classes=int(y.max()) + 1)
    model = model.to(memory_format=torch.channels_last)
    steps = max(EPOCHS * len(y) // BATCH_SIZE, MIN_STEPS)
    order = torch.cat(
        [torch.randperm(len(y)) for _ in range(math.ceil(steps * BATCH_SIZE / len(y)))]
    )
    optimizer = torch.optim.AdamW(model.parameters(), rate, weight_decay=0.05, fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, rate, total_steps=steps)
    for rows in order.split(BATCH_SIZE)[:steps]:
        with AUTOCAST:
            logits = model(torch.stack([AUGMENT(images[row]) for row in rows]))
        torch.nn.functional.cross_entropy(logits.float(), torch.tensor(y)[rows]).backward()
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()
    return model.eval()


def run_resnet(train: list[Image.Image], y: np.ndarray, test: list[Image.Image]) -> dict[str, Any]:
    """Fine-tunes timm's ResNet-18. Without a given rate, selects one on a 25% validation split."""
    rates = [float(rate) for rate in sys.argv[3:]] or list(LEARNING_RATES)
    start = time.perf_counter()
    if len(rates) > 1:
        x, x_validation, y_train, y_validation = train_test_split(
            train, y, stratify=y, random_state=0
        )
        rates.sort(
            key=lambda rate: np.mean(
                compute_outputs(train_resnet(x, y_train, rate), x_validation).argmax(1)
                != y_validation
            )
        )
    search_seconds = time.perf_counter() - start
    predicted = compute_outputs(train_resnet(train, y, rates[0]), test).argmax(axis=1).tolist()
    return {"predicted": predicted, "rate": rates[0], "search_seconds": search_seconds}


if __name__ == "__main__":
    with Path(sys.argv[2]).open(encoding="utf-8", newline="") as file:
        rows = list(csv.DictReader(file))
    train, test = (
        [Image.open(row["path"]).convert("RGB") for row in rows if row["split"] == split]
        for split in ("train", "test")
    )
    labels = np.array([int(row["label"]) for row in rows if row["split"] == "train"])
    print(
        json.dumps(
            {"probe": run_linear_probe, "resnet": run_resnet}[sys.argv[1]](train, labels, test)
        )
    )
