"""Compares `fvr train` on masks with a linear probe on DINOv2 and a pretrained U-Net.

python benchmarks/segmentation.py --data CAMVID --out DIRECTORY
Each variant runs in one process, timed end to end. A repeated command resumes.
"""

import json
import os
import shutil
import sys
from pathlib import Path
from typing import Any, Literal, get_args

import numpy as np
import tyro
from PIL import Image
from transfer_learning import run_cached

Condition = Literal["all", "few", "pedestrians"]
Variant = Literal["default", "fast", "probe", "unet"]

PEERS = Path(__file__).with_name("segmentation_peers.py")
TRAINING_IMAGE_COUNTS = {"few": 30, "pedestrians": 60}
FAST_OPTIONS = ("--model", "dinov2_segmenter:130", "--unfreeze", "0", "--epochs", "2")
IGNORED_LABEL = 255


def write_subset(source: Path, condition: Condition, target: Path) -> None:
    """Copies evenly spaced training images and all test images, with the condition's classes."""
    class_names = (source / "classes.txt").read_text("utf-8").split()
    class_ids = np.arange(256, dtype=np.uint8)
    if condition == "pedestrians":
        class_ids[:IGNORED_LABEL] = class_ids[:IGNORED_LABEL] == class_names.index("pedestrian")
        class_names = ["background", "pedestrian"]
    for split in ("train", "val"):
        paths = sorted((source / split / "images").iterdir())
        count = TRAINING_IMAGE_COUNTS[condition] if split == "train" else len(paths)
        for kind in ("images", "masks"):
            (target / split / kind).mkdir(parents=True, exist_ok=True)
        for index in np.linspace(0, len(paths) - 1, count, dtype=int):
            shutil.copyfile(paths[index], target / split / "images" / paths[index].name)
            mask_path = Path(split, "masks", f"{paths[index].stem}.png")
            Image.fromarray(class_ids[Image.open(source / mask_path)]).save(target / mask_path)
    (target / "classes.txt").write_text("\n".join(class_names), "utf-8")


def run_timed(cache_path: Path, command: list[Any]) -> dict[str, Any]:
    """Returns the result of `run_cached`, with the command's "cpu_seconds"."""
    start = sum(os.times()[2:4])
    result = run_cached(cache_path, *command)
    result.setdefault("cpu_seconds", sum(os.times()[2:4]) - start)
    cache_path.write_text(json.dumps(result))
    return result


def main(
    data: Path,
    out: Path,
    conditions: tuple[Condition, ...] = get_args(Condition),
    variants: tuple[Variant, ...] = get_args(Variant),
    peer_python: str = sys.executable,
    cpu_time: bool = False,
) -> None:
    """Prints a row for each condition and variant. The U-Net gets the time of `default`.

    Args:
        cpu_time: Whether to run on one thread and measure CPU time instead of elapsed time.
    """
    time_key, clock_options = "seconds", []
    if cpu_time:
        time_key, clock_options = "cpu_seconds", ["--cpu-time"]
        os.environ.update(OMP_NUM_THREADS="1", TF_NUM_INTRAOP_THREADS="1")
    print("| Data | Variant | mIoU | Pedestrian IoU | Seconds | GB |")
    for condition in conditions:
        case_directory, directory = out / condition, data
        case_directory.mkdir(parents=True, exist_ok=True)
        if condition != "all":
            directory = case_directory / "data"
            write_subset(data, condition, directory)
        train = sys.executable, "-m", "fvr_keras", "train", directory, "--json", "--out"
        commands = {
            "default": [*train, case_directory / "default"],
            "fast": [*train, case_directory / "fast", *FAST_OPTIONS],
            "probe": [peer_python, PEERS, "probe", directory],
            "unet": [peer_python, PEERS, "unet", directory, *clock_options, "--seconds"],
        }
        for variant in variants:
            if variant == "unet":
                default = run_timed(case_directory / "default.json", commands["default"])
                commands["unet"].append(default[time_key])
            result = run_timed(case_directory / f"{variant}.json", commands[variant])
            print(
                f"| {condition} | {variant} | {100 * result['miou']:.1f} | "
                f"{100 * result['class_iou']['pedestrian']:.1f} | {result[time_key]:.0f} | "
                f"{result['gigabytes']:.1f} |",
                flush=True,
            )


if __name__ == "__main__":
    tyro.cli(main)
