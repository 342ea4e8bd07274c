"""Compares the default `fvr train` with a linear probe, cleanlab and a fine-tuned ResNet.

python benchmarks/transfer_learning.py --data DIRECTORY... --out DIRECTORY
Each variant runs in one process, timed end to end. A repeated command resumes.
"""

import csv
import json
import os
import subprocess
import sys
import time
from pathlib import Path
from typing import Any, Literal, get_args

import numpy as np
import tyro
from sklearn import metrics

from fvr_keras.data import Dataset, load

Condition = Literal["clean", "five a class", "30% wrong"]
PEERS = Path(__file__).with_name("transfer_learning_peers.py")


def write_manifest(data: Dataset, condition: str, path: Path) -> np.ndarray:
    """Writes the CSV that every variant reads, and returns the mask of corrupted labels."""
    rng, train = np.random.default_rng(0), data.train
    if condition == "five a class":
        by_class = (np.flatnonzero(train.labels == label) for label in range(data.num_classes))
        train = train.subset(np.concatenate([rng.permutation(rows)[:5] for rows in by_class]))
    noise_fraction = 0.3 if condition == "30% wrong" else 0
    is_corrupted = rng.permutation(len(train)) < noise_fraction * len(train)
    offsets = rng.integers(1, data.num_classes, len(train))
    labels = (train.labels + is_corrupted * offsets) % data.num_classes
    with path.open("w", encoding="utf-8", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(["path", "label", "split"])
        for name, split, split_labels in [
            ("train", train, labels),
            ("test", data.test, data.test.labels),
        ]:
            writer.writerows(
                [split.get_example_name(index), label, name]
                for index, label in enumerate(split_labels)
            )
    return is_corrupted


def run_cached(cache_path: Path, *command: Any) -> dict[str, Any]:
    if not cache_path.exists():
        start = time.perf_counter()
        with subprocess.Popen(list(map(str, command)), stdout=subprocess.PIPE) as process:
            result = json.load(process.stdout)
            usage = os.wait4(process.pid, 0)[2]
        result |= {"seconds": time.perf_counter() - start, "gigabytes": usage.ru_maxrss / 2**20}
        cache_path.write_text(json.dumps(result))
    return json.loads(cache_path.read_text())


def main(
    data: list[Path],
    out: Path,
    peer_python: str = sys.executable,
    conditions: tuple[Condition, ...] = get_args(Condition),
    resnet: bool = True,
) -> None:
    """Prints a row for each data set and condition.

    Args:
        resnet: Whether to run the ResNet, which takes longest.
    """
    fvr = sys.executable, "-m", "fvr_keras"
    print("| Data | Ours | Probe | With cleanlab | ResNet-18 | Wrong labels: ours, cleanlab |")
    for data_directory in data:
        dataset, rate_argument = load(data_directory), []
        for condition in conditions:
            case_directory = out / data_directory.name / condition
            case_directory.mkdir(parents=True, exist_ok=True)
            manifest = case_directory / "list.csv"
            is_corrupted = write_manifest(dataset, condition, manifest)
            run = case_directory / "run"
            fvr_result = run_cached(
                case_directory / "ours.json", *fvr, "train", manifest, "--out", run, "--json"
            )
            probe = run_cached(case_directory / "probe.json", peer_python, PEERS, "probe", manifest)
            peer_results = [
                (probe["predicted"], probe["seconds"] - probe["cleanlab_seconds"]),
                (probe["cleaned"], probe["seconds"]),
            ]
            if resnet:
                command = peer_python, PEERS, "resnet", manifest, *rate_argument
                result = run_cached(case_directory / "resnet.json", *command)
                rate_argument = [result["rate"]]
                seconds = result["seconds"] - result["search_seconds"]
                peer_results.append((result["predicted"], seconds))
            true_labels = dataset.test.labels
            scores = [
                (fvr_result["accuracy"], fvr_result["balanced_accuracy"], fvr_result["seconds"])
            ]
            for predicted, seconds in peer_results:
                balanced_accuracy = metrics.balanced_accuracy_score(true_labels, predicted)
                scores.append((np.mean(true_labels == predicted), balanced_accuracy, seconds))
            cells = [
                f"{100 * accuracy:.1f} ({100 * balanced_accuracy:.1f}), {seconds:.0f} s"
                for accuracy, balanced_accuracy, seconds in scores
            ]
            if not resnet:
                cells.append("not run")
            precision_cell = ""
            if is_corrupted.any():
                review = run_cached(case_directory / "review.json", *fvr, "review", run, "--json")
                suspects = review["suspects"]
                score_by_path = {suspect["path"]: suspect["score"] for suspect in suspects}
                fvr_scores = [
                    score_by_path.get(dataset.train.get_example_name(index), 0)
                    for index in range(len(is_corrupted))
                ]
                precisions = (
                    metrics.average_precision_score(is_corrupted, issue_scores)
                    for issue_scores in (fvr_scores, probe["issue_scores"])
                )
                precision_cell = ", ".join(f"{precision:.3f}" for precision in precisions)
            print(
                f"| {data_directory.name}, {condition} | {' | '.join(cells)} | {precision_cell} |",
                flush=True,
            )


if __name__ == "__main__":
    tyro.cli(main)
