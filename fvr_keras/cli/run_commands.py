"""The commands that use a finished run."""

from pathlib import Path
from typing import Annotated, Literal

import tyro

from fvr_keras.cli import output
from fvr_keras.cli.environment import load_keras
from fvr_keras.internal.optional_imports import require_tensorflow
from fvr_keras.training.run import Run

RunPath = Annotated[Path, tyro.conf.arg(metavar="RUN", help="A run directory.")]
Images = Annotated[
    tuple[Path, ...], tyro.conf.arg(metavar="IMAGE...", help="Image files or directories.")
]


def evaluate(
    run: RunPath,
    data: Annotated[str | None, tyro.conf.arg(metavar="DATA")] = None,
    /,
    json: output.JsonFlag = False,
) -> None:
    """Score a run on its test split, or on other data.

    Args:
        data: Another data set. Uses its test split if it has one, or else all of it. Examples that
            the run trained or validated on are excluded.
    """
    opened_run = _open_run(run)
    from fvr_keras.experiments.inference import evaluate_run

    scores = evaluate_run(opened_run, data)
    if json:
        output.print_json(scores)
        return
    output.print_scores(scores, opened_run.metric)
    if scores["not_scored"]:
        print(f"\nExcluded {scores['not_scored']:,} examples that the run trained or validated on.")


def predict(
    run: RunPath,
    images: Images,
    /,
    csv: Path | None = None,
    masks: Path | None = None,
    overlays: Path | None = None,
    json: output.JsonFlag = False,
) -> None:
    """Classify or segment images.

    Args:
        csv: Write each path, its label, every class's probability and is_unknown to this file
            instead.
        masks: The output directory for a segmentation run's masks, which hold the values of the
            training masks.
        overlays: The output directory for a segmentation run's color overlays. Defaults to
            overlays/ in the run directory, unless --masks, --csv or --json is given.
    """
    opened_run, paths = _open_run(run, allow_provisional=True), _find_images(images)
    from fvr_keras.data.source import raise_if_invalid
    from fvr_keras.experiments import inference

    if opened_run.task.has_masks and not (overlays or masks or csv or json):
        overlays = run / "overlays"
    problems: list[str] = []
    rows = inference.predict(opened_run, paths, problems, masks, overlays)
    if csv:
        rows = inference.stream_predictions_to_csv(csv, rows, opened_run)
    if json:
        output.print_json(list(rows))
    elif csv:
        print(f"Predictions written to {csv}: {sum(1 for _ in rows):,}")
    else:
        output.print_predictions(rows, opened_run.class_names)
        output.print_label_rule(opened_run.serialize_label_offsets(opened_run.label_offsets))
    if overlays and not json:
        print(f"\nThe overlays are in {overlays}")
    elif masks and not json:
        print(f"\nThe masks in {masks} hold class values. To view them, add --overlays DIRECTORY.")
    scored = len(paths) - len(problems)
    raise_if_invalid(problems, f"Some files are unreadable. Images scored: {scored:,}.")


def review(run: RunPath, /, out: Path | None = None, json: output.JsonFlag = False) -> None:
    """Show per-class scores, the most confident test errors, and likely mislabeled examples.

    In review.html you accept or reject each suggested label, and download a CSV list to train on.
    For masks it shows each class's IoU and the worst test images.

    Args:
        out: The output directory for review.html and review.csv. Defaults to the run directory.
    """
    opened_run, directory = _open_run(run), out or run
    from fvr_keras.cli import review_output
    from fvr_keras.experiments import output_files, review_report
    from fvr_keras.experiments.review import Review, review

    csv_path, html_path = directory / "review.csv", directory / "review.html"
    output_files.check_replaceable(html_path, output_files.REVIEW_MARKER)
    result = review(opened_run)
    review_report.write_review_csv(result, csv_path)
    review_report.write_review_html(result, html_path)
    if json:
        output.print_json(result.to_json() | {"page": str(html_path), "csv": str(csv_path)})
    elif isinstance(result, Review):
        review_output.print_label_review(result)
        print(f"\nReport: {html_path}\nRanked training labels: {csv_path}")
    else:
        review_output.print_segmentation_review(result)
        print(f"\nReport: {html_path}\nRanked test images: {csv_path}")


def explain(
    run: RunPath,
    images: Images,
    /,
    out: Path | None = None,
    method: Literal["gradcam", "gradcam++", "layercam"] = "gradcam",
    label: str | None = None,
    layer: str | None = None,
    baseline: Path | None = None,
    channels: bool = False,
) -> None:
    """Draw a run's Grad-CAM map for each image.

    Args:
        out: The output image. Defaults to explanation.png in the run directory.
        method: The class activation mapping method.
        label: The class to explain. Defaults to the predicted class.
        layer: The target layer. Defaults to the last spatial layer.
        baseline: A second run, drawn in the row above.
        channels: Draw the five most active channels for one image, as in the paper's Figure 3.
    """
    runs = _open_runs([run] if baseline is None else [baseline, run])
    paths = _find_images(images)
    require_tensorflow("Grad-CAM")
    from fvr_keras.experiments import gradcam_figures, output_files

    output_path = out or run / "explanation.png"
    if output_path.resolve() in {path.resolve() for path in paths}:
        raise FileExistsError(f"--out must not be one of the images. Received: {output_path}")
    if out:
        output_files.check_replaceable(out, output_files.FIGURE_MARKER)
    if channels:
        figure = gradcam_figures.draw_top_channels(runs, paths, layer)
    else:
        figure = gradcam_figures.draw_gradcam_maps(runs, paths, layer, method, label)
    output_files.save_marked_figure(figure, output_path)
    print(output_path)


def analyze(
    runs: Annotated[tuple[Path, ...], tyro.conf.arg(metavar="RUN...")],
    /,
    out: Path | None = None,
    json: output.JsonFlag = False,
) -> None:
    """Compute and plot the feature statistics of one run, or of several side by side.

    Args:
        runs: Run directories.
        out: The output directory for the figures. Defaults to analysis/ in the first run.
    """
    opened_runs = _open_runs(list(runs))
    from fvr_keras.experiments import inspection, output_files

    analysis = inspection.analyze_runs(opened_runs)
    directory = out or runs[0] / "analysis"
    figures = {directory / f"{name}.png": figure for name, figure in analysis.figures.items()}
    if out:
        for path in figures:
            output_files.check_replaceable(path, output_files.FIGURE_MARKER)
    for path, figure in figures.items():
        output_files.save_marked_figure(figure, path)
    if json:
        output.print_json({"runs": analysis.numbers, "pictures": str(directory)})
        return
    columns = [
        inspection.format_summary_rows(summary)
        | {"Calibration error, test": f"{summary['test']['ece']:.2%}"}
        | inspection.format_bound_rows(summary)
        for summary in analysis.numbers.values()
    ]
    rows = ([label, *(column[label] for column in columns)] for label in columns[0])
    output.print_table(["", *opened_runs], rows)
    bound = next(iter(analysis.numbers.values()))["bounds"]["total_deviation"]
    print(f"\n{bound['assumptions']}\n\nThe figures are in {directory}")


def export(
    run: RunPath,
    path: Path,
    /,
    versioned: Annotated[bool, tyro.conf.FlagCreatePairsOff] = False,
    quantize: Literal["float16", "int8"] | None = None,
) -> None:
    """Export a run's model for serving.

    Args:
        path: A .keras, .tflite or .onnx file, or otherwise a SavedModel directory.
        versioned: Write to the next numbered subdirectory of PATH, as TensorFlow Serving expects.
        quantize: The weight type of a .tflite or .onnx file. It is verified on the run's data.
    """
    opened_run = _open_run(run, allow_provisional=True)
    from fvr_keras.experiments import output_files
    from fvr_keras.training import run_export

    path = run_export.get_next_version_directory(path) if versioned else path
    run_export.check_export_path(opened_run, path)
    output_files.check_replaceable(path, output_files.EXPORT_MARKER)
    offsets, detector = opened_run.label_offsets, opened_run.unknown_detector
    report = run_export.export_run(
        opened_run, opened_run.model(), path, offsets, detector, quantize
    )
    print(path)
    if quantize:
        print(report)


def _open_run(path: Path, allow_provisional: bool = False) -> Run:
    run = Run.open(path, allow_provisional=allow_provisional)
    load_keras()
    return run


def _open_runs(paths: list[Path]) -> dict[str, Run]:
    """Opens runs, keyed by the shortest path suffixes that distinguish them."""
    parts = [path.resolve().parts for path in paths]
    if not paths or len(set(parts)) < len(parts):
        raise ValueError(f"Pass one or more distinct runs. Received: {list(map(str, paths))}")
    depth = next(n for n in range(1, 1000) if len({part[-n:] for part in parts}) == len(parts))
    titles = ["/".join(part[-depth:]) for part in parts]
    return dict(zip(titles, map(_open_run, paths), strict=True))


def _find_images(images: tuple[Path, ...]) -> list[Path]:
    from fvr_keras.data.files import find_images

    if not images:
        raise ValueError("Pass at least one image file or directory.")
    return find_images(images)
