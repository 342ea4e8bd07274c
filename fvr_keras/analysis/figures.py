"""Plots of features and logits. Each takes a mapping of title to result, one per panel."""

import dataclasses
import math
import os
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib import colormaps
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from fvr_keras.analysis.calibration import Calibration
from fvr_keras.internal import file_io

_PANEL_INCHES = 4.2
_MAX_COLUMNS = 4
_MAX_NAMED_CLASSES = 20
_GRAY = (0.8, 0.8, 0.8)
# tab20 alternates dark and light colors; use the dark ones first.
_PALETTE = colormaps["tab20"]([*range(0, 20, 2), *range(1, 20, 2)])[:, :3]
_PALETTE[7] = 0.15  # Replaces tab20's gray, which resembles _GRAY.


@dataclasses.dataclass(frozen=True, eq=False)
class Points:
    """2D or 3D samples with their class ids. `train` samples are drawn in the background."""

    positions: np.ndarray
    labels: np.ndarray
    train: Points | None = None


def plot_points(panels: Mapping[str, Points], class_names: Sequence[str]) -> Figure:
    """Draws PCA or t-SNE points by class. With over 20 classes, only the first 10 are colored."""
    named_count = len(class_names) if len(class_names) <= _MAX_NAMED_CLASSES else 10
    colors = np.vstack([_PALETTE[:named_count], _GRAY])
    is_3d = any(points.positions.shape[1] == 3 for points in panels.values())
    figure, grid = _create_panels(list(panels), projection="3d" if is_3d else None)
    for axes, points in zip(grid, panels.values(), strict=True):
        if points.train is not None:
            _draw_points(axes, points.train, colors, marker="+", s=16, linewidths=0.7, alpha=0.3)
        _draw_points(axes, points, colors, s=13, linewidths=0.3, edgecolors="white", alpha=0.95)
        axes.locator_params(nbins=4)

    names = [sanitize_label(name) for name in class_names[:named_count]]
    if named_count < len(class_names):
        names.append(f"{len(class_names) - named_count} others")
    handles = [Line2D([], [], ls="", marker="o", color=color) for color in colors[: len(names)]]
    if any(points.train is not None for points in panels.values()):
        handles += [Line2D([], [], ls="", marker=marker, color="0.3") for marker in "+."]
        names += ["train", "test"]
    entry_inches = 0.3 + 0.072 * max(map(len, names))
    columns = max(1, int(figure.get_figwidth() / entry_inches))
    figure.set_figheight(figure.get_figheight() + 0.18 * math.ceil(len(names) / columns))
    figure.legend(
        handles,
        names,
        loc="outside lower center",
        ncols=columns,
        frameon=False,
        fontsize=8.5,
        handlelength=1,
        handletextpad=0.3,
        columnspacing=0.6,
    )
    return figure


def plot_class_logits(matrices: Mapping[str, np.ndarray], class_names: Sequence[str]) -> Figure:
    """Draws class-by-logit matrices, each on its own scale, with zero in white."""
    figure, grid = _create_panels(list(matrices))
    ticks = range(0, len(class_names), math.ceil(len(class_names) / _MAX_NAMED_CLASSES))
    names = [sanitize_label(class_names[tick], 14) for tick in ticks]
    colors = colormaps["RdBu_r"].with_extremes(bad=_GRAY)
    for axes, matrix in zip(grid, matrices.values(), strict=True):
        limit = np.abs(np.nan_to_num(matrix)).max() or 1
        image = axes.imshow(matrix, colors, vmin=-limit, vmax=limit, interpolation="nearest")
        axes.set_xticks(ticks, names, rotation=90 if max(map(len, names)) > 2 else 0)
        axes.set_yticks(ticks, names)
        axes.set(xlabel="true class", ylabel="logit")
        colorbar = figure.colorbar(image, cax=axes.inset_axes((1.03, 0, 0.04, 1)))
        colorbar.ax.tick_params(labelsize=8.5)
    return figure


def plot_reliability(calibrations: Mapping[str, Calibration]) -> Figure:
    """Draws accuracy against confidence. Marker area grows with the bin's example count."""
    figure, grid = _create_panels(list(calibrations))
    for axes, calibration in zip(grid, calibrations.values(), strict=True):
        confidence, accuracy = calibration.reliability()
        fractions = calibration.counts[calibration.counts > 0] / calibration.counts.sum()
        axes.plot([0, 1], [0, 1], color=_GRAY, linestyle="--", linewidth=1, zorder=0)
        axes.scatter(confidence, accuracy, s=10 + 300 * fractions, color=_PALETTE[0], alpha=0.8)
        axes.text(0, 1, f"calibration error {calibration.error:.2%}", va="top", fontsize=9)
        axes.set(xlabel="confidence", ylabel="accuracy", xlim=(-0.05, 1.05), ylim=(-0.05, 1.05))
    return figure


def sanitize_label(text: str, width: int = 24) -> str:
    """Returns `text` as one line of at most `width` characters, with mathtext escaped."""
    text = "".join(char if char.isprintable() else " " for char in str(text))
    if len(text) > width:
        # Names often differ only at one end, so truncate the middle.
        text = f"{text[: width // 2]}…{text[-((width - 1) // 2) :]}"
    return text.replace("$", r"\$")


def apply_axes_style(axes: Any) -> None:
    """Applies the package's spine and tick style to `axes`."""
    axes.spines[["top", "right"]].set_visible(False)
    axes.spines[:].set_color("0.6")
    axes.tick_params(labelsize=8.5, color="0.6")


def _create_panels(titles: Sequence[str], projection: str | None = None) -> tuple[Figure, list]:
    if not titles:
        raise ValueError("A plot needs at least one result. Received none.")
    rows = math.ceil(len(titles) / _MAX_COLUMNS)
    columns = math.ceil(len(titles) / rows)
    size = (_PANEL_INCHES * columns, 0.9 * _PANEL_INCHES * rows)
    figure = Figure(size, dpi=150, layout="constrained")
    grid = []
    for index, title in enumerate(titles, start=1):
        axes = figure.add_subplot(rows, columns, index, projection=projection)
        axes.set_title(sanitize_label(title, 36), fontsize=11, fontweight="bold")
        apply_axes_style(axes)
        grid.append(axes)
    return figure, grid


def _draw_points(axes: Any, points: Points, colors: np.ndarray, **style: Any) -> None:
    color_ids = np.minimum(points.labels, len(colors) - 1)
    order = np.argsort(color_ids < len(colors) - 1, kind="stable")  # Draws gray points first.
    axes.scatter(*points.positions[order].T, c=colors[color_ids[order]], rasterized=True, **style)


def save_figure(figure: Figure, path: str | os.PathLike[str]) -> None:
    """Writes `figure` atomically, in the format given by the suffix of `path`."""
    with file_io.replace_atomically(path) as temporary_path:
        figure.savefig(temporary_path, dpi=150, format=temporary_path.suffix[1:] or "png")
