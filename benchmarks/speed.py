"""Times fvr_keras and its peers alternately, and prints ratios and peak memory."""

import json
from pathlib import Path

import commands
import gradcam
import imagenet_input
import penalty
import pipelines
import scaling
import training
import tyro
import user_model
from harness import measure_case

GROUPS = (penalty, training, pipelines, imagenet_input, gradcam, commands, user_model, scaling)
CASES = [case for group in GROUPS for case in group.CASES]


def main(only: tuple[str, ...] = (), out: Path | None = None) -> None:
    """Prints a Markdown table. The ratio is a variant's median time over the first variant's.

    Args:
        only: Run the cases whose title contains one of these words.
        out: A JSON file for every round's time. Cases that are not run keep their entries.
    """
    results = json.loads(out.read_text()) if out and out.exists() else {}
    print("| Workload | Implementation | Median ms | Range | Ratio | Extra MB |")
    print("|---|---|---|---|---|---|")
    for case in CASES:
        if only and not any(word in case.title for word in only):
            continue
        timings = measure_case(case)
        reference = next(iter(timings.values()))
        for name, timing in timings.items():
            low, median, high = (
                f"{1000 * seconds:,.{0 if seconds > 0.1 else 2}f}"
                for seconds in (min(timing.seconds), timing.median, max(timing.seconds))
            )
            title = case.title if timing is reference else ""
            ratio, memory = (
                f"{timing.median / reference.median:.2f}",
                f"{timing.extra_megabytes:.0f}",
            )
            name += f" ({timing.outcome})" if timing.outcome else ""
            print(
                f"| {title} | {name} | {median} | {low} to {high} | {ratio} | {memory} |",
                flush=True,
            )
        if out:
            results[case.title] = {name: vars(timing) for name, timing in timings.items()}
            out.write_text(json.dumps(results, indent=1))


if __name__ == "__main__":
    tyro.cli(main, description=__doc__)
