"""Prints results to standard output, as tables or as JSON."""

import io
import json
import sys
from collections.abc import Iterable, Mapping, Sequence
from typing import Annotated, Any

import tyro

from fvr_keras.internal.console import format_table

_MAX_PRINTED_OFFSETS = 5

JsonFlag = Annotated[bool, tyro.conf.arg(help="Print JSON."), tyro.conf.FlagCreatePairsOff]

_SCORE_COLUMNS = {
    "miou": ("mIoU", ".2%"),
    "accuracy": ("accuracy", ".2%"),
    "balanced_accuracy": ("balanced", ".2%"),
    "majority": ("majority class", ".2%"),
    "top5": ("top-5", ".2%"),
    "nll": ("log loss", ".4f"),
    "ece": ("calibration error", ".2%"),
}


def suppress_output() -> None:
    """Discards standard output. Called on non-chief workers."""
    sys.stdout = io.StringIO()


def print_json(value: object) -> None:
    print(json.dumps(value, indent=2))


def print_table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    print(format_table(header, rows))


def print_predictions(rows: Iterable[Mapping[str, Any]], class_names: Sequence[str]) -> None:
    """Prints each image's label, the probability of that label, and whether it is unknown."""
    indices = {name: index for index, name in enumerate(class_names)}
    table = []
    for row in rows:
        probability = row["probabilities"][indices[row["label"]]]
        table.append([row["path"], row["label"], f"{probability:.1%}"])
        if row["is_unknown"] is not None:
            table[-1].append("yes" if row["is_unknown"] else "no")
    column_count = max(map(len, table), default=3)
    print_table(["image", "label", "probability", "unknown"][:column_count], table)


def print_choices(choices: Mapping[str, Any]) -> None:
    if not choices:
        return
    blocks = choices["blocks"]
    depth = {0: "none", 1: "1 block"}.get(blocks, f"{blocks} blocks")
    print(
        f"Linear probe: shrinkage {choices['shrinkage']}, on {choices['examples']:,} training "
        f"examples. Cross-validated accuracy: {choices['cross_validated_accuracy']:.1%}. "
        f"Estimated label noise: {choices['label_noise']:.0%}.\n"
        f"Fine-tuning: {depth} ({choices['reason']}).\n"
    )


def print_scores(scores: Mapping[str, Any], metric: str) -> None:
    keys = [key for key in dict.fromkeys([metric, *_SCORE_COLUMNS]) if key in scores]
    header = [_SCORE_COLUMNS[key][0] for key in keys]
    row = [format(scores[key], _SCORE_COLUMNS[key][1]) for key in keys]
    interval = f"{100 * scores['low']:.2f} to {100 * scores['high']:.2f}"
    header[1:1] = ["95% interval", "examples"]
    row[1:1] = [interval, f"{scores['examples']:,}"]
    print_table(header, [row])
    if class_iou := scores.get("class_iou"):
        print()
        cells = ["absent" if iou is None else f"{iou:.2%}" for iou in class_iou.values()]
        print_table(["class", "IoU"], zip(class_iou, cells, strict=True))
    print_label_rule(scores)


def print_label_rule(scores: Mapping[str, Any]) -> None:
    """Prints how labels are selected, unless the label is always the most probable class."""
    offsets = scores.get("label_offsets")
    if not offsets:
        return
    names = sorted(filter(offsets.get, offsets), key=offsets.get, reverse=True)
    items = ", ".join(f"{name} {offsets[name]:+.2f}" for name in names[:_MAX_PRINTED_OFFSETS])
    if len(names) > _MAX_PRINTED_OFFSETS:
        items += f" and {len(names) - _MAX_PRINTED_OFFSETS:,} more"
    print(
        f"\nLabel rule: argmax(logits + offsets), to favor rare classes. Offsets: {items}.\n"
        "The probabilities have no offsets. With --metric accuracy, training sets none."
    )
