"""Times variants in alternation, each in a separate process. Measuring memory requires Linux."""

import contextlib
import dataclasses
import multiprocessing
import os
import re
import statistics
import tempfile
import time
from collections.abc import Callable, Mapping
from multiprocessing.connection import Connection
from pathlib import Path

Workload = Callable[[], object]
"""The function to time. If it returns a string, such as an accuracy, that is reported too."""
WorkloadFactory = Callable[[], Workload]
"""Imports libraries, creates inputs in an empty working directory, and returns the workload."""


@dataclasses.dataclass(frozen=True)
class Case:
    """One benchmark. Ratios are relative to the first variant. A round times `repeats` calls."""

    title: str
    variants: Mapping[str, WorkloadFactory]
    rounds: int = 5
    repeats: int = 1
    warm_up: bool = True


@dataclasses.dataclass(frozen=True)
class Timing:
    seconds: list[float]
    extra_megabytes: float
    outcome: str

    @property
    def median(self) -> float:
        return statistics.median(self.seconds)


def measure_case(case: Case) -> dict[str, Timing]:
    try:
        return _measure_variants(case)
    finally:  # If one worker fails, the others would block indefinitely.
        for worker in multiprocessing.active_children():
            worker.kill()


def _measure_variants(case: Case) -> dict[str, Timing]:
    pipes, workers = {}, []
    for name, create_workload in case.variants.items():
        pipes[name], worker_pipe = multiprocessing.Pipe()
        workers.append(
            multiprocessing.Process(
                target=_serve_in_temporary_directory, args=(create_workload, case, worker_pipe)
            )
        )
        workers[-1].start()
        worker_pipe.close()
        pipes[name].recv()
    seconds: dict[str, list[float]] = {name: [] for name in pipes}
    for _ in range(case.rounds):
        for name, pipe in pipes.items():
            pipe.send("time")
            seconds[name].append(pipe.recv())
    timings = {}
    for (name, pipe), worker in zip(pipes.items(), workers, strict=True):
        pipe.send("stop")
        timings[name] = Timing(seconds[name], *pipe.recv())
        worker.join()
    return timings


def _serve_in_temporary_directory(
    create_workload: WorkloadFactory, case: Case, pipe: Connection
) -> None:
    with tempfile.TemporaryDirectory() as directory, contextlib.chdir(directory):
        _serve_requests(create_workload, case, pipe)


def _serve_requests(create_workload: WorkloadFactory, case: Case, pipe: Connection) -> None:
    # Every variant uses oneDNN, unless its factory removes the variable.
    os.environ.update(TF_ENABLE_ONEDNN_OPTS="1", TF_CPP_MIN_LOG_LEVEL="3")
    workload = create_workload()
    Path("/proc/self/clear_refs").write_text("5")  # Resets the peak resident set size.
    start_memory = _read_peak_megabytes()
    if case.warm_up:
        workload()
    pipe.send("ready")
    outcome = ""
    while pipe.recv() == "time":
        start = time.perf_counter()
        for _ in range(case.repeats):
            outcome = _get_result_text(workload())
        pipe.send((time.perf_counter() - start) / case.repeats)
    pipe.send((_read_peak_megabytes() - start_memory, outcome))


def _get_result_text(result: object) -> str:
    return result if isinstance(result, str) else ""


def _read_peak_megabytes() -> float:
    return int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0]) / 1024
