"""End-to-end benchmarks of the commands, including startup."""

import json
import os
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

from harness import Case, Workload

FVR = ("-m", "fvr_keras")
TORCH_SCRIPT = str(Path(__file__).resolve().with_name("torch_cifar.py"))


def run_python(*arguments: str, expected_status: int = 0) -> str:
    with tempfile.TemporaryDirectory() as directory:
        command = [sys.executable, *arguments]
        process = subprocess.run(command, cwd=directory, capture_output=True, text=True)
    if process.returncode != expected_status:
        raise RuntimeError(process.stderr)
    return process.stdout


def make_command_workload(*lines: str, expected_status: int = 0) -> Workload:
    return lambda: [
        run_python(*FVR, *line.split(), expected_status=expected_status) for line in lines
    ]


def make_accuracy_workload(program: tuple[str, ...], options: str) -> Workload:
    data = os.environ["CIFAR100"]
    return lambda: f"{json.loads(run_python(*program, data, *options.split()))['accuracy']:.1%}"


TRAIN_COMMANDS = [
    f"train digits --seed {seed} --gamma {gamma}" for gamma in (0, "auto") for seed in range(5)
]
# Selected on 5,000 held-out training images. `fvr train` scored 54.5% there, and PyTorch 53.4%,
# 53.9% and 55.1% at learning rates of 0.15, 0.3 and 0.6.
FVR_OPTIONS = "--epochs 3 --batch-size 256 --learning-rate 0.75 --schedule poly --augmentation flip"
TORCH_OPTIONS = "--learning-rate 0.6 --bfloat16"
TIME_TO_ACCURACY = Case(
    "Time to 55% on CIFAR-100, convnet",
    {
        "`fvr train`, 3 epochs": partial(
            make_accuracy_workload, (*FVR, "train"), f"{FVR_OPTIONS} --validation-fraction 0 --json"
        ),
        "PyTorch, 5 epochs": partial(
            make_accuracy_workload, (TORCH_SCRIPT,), f"{TORCH_OPTIONS} --epochs 5"
        ),
    },
    rounds=2,
    warm_up=False,
)
CASES = [
    *([TIME_TO_ACCURACY] if "CIFAR100" in os.environ else []),
    Case(
        "Compare on digits, 2 methods, 5 seeds",
        {
            "`fvr compare`": partial(make_command_workload, "compare digits"),
            "ten `fvr train`": partial(make_command_workload, *TRAIN_COMMANDS),
        },
        rounds=1,
        warm_up=False,
    ),
    Case(
        "Start-up",
        {
            "`fvr --help`": partial(make_command_workload, "--help"),
            "a mistyped option": partial(
                make_command_workload, "train digits --epohcs 3", expected_status=2
            ),
        },
    ),
]
