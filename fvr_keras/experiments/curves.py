"""Training curves of several methods: the mean and the range over seeds."""

import itertools
from collections.abc import Mapping, Sequence

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, PercentFormatter

from fvr_keras.analysis.figures import apply_axes_style

History = Mapping[str, Sequence[float]]


def plot_curve(
    histories: Mapping[str, Sequence[History]], column: str, colors: Mapping[str, str], score: bool
) -> Figure | None:
    """Plots one column of each method's histories, or returns None if no method has it.

    With `score`, the axis is in percent and zoomed on the later epochs. Otherwise it is
    logarithmic if the values span a factor of ten.
    """
    curves = {
        name: _stack_column(seeds, column)
        for name, seeds in histories.items()
        if all(column in history for history in seeds)
    }
    curves = {name: curve for name, curve in curves.items() if np.isfinite(curve).any()}
    if not curves:
        return None
    figure = Figure((4.2, 2.7), layout="constrained")
    axes = figure.add_subplot(xlabel="epoch")
    for name, curve in curves.items():
        is_logged = np.isfinite(curve).any(axis=0)
        epochs, curve = np.flatnonzero(is_logged) + 1, curve[:, is_logged]
        low, mean, high = (reduce(curve, axis=0) for reduce in (np.nanmin, np.nanmean, np.nanmax))
        color, marker = colors[name], "o" if len(epochs) < 10 else None
        axes.fill_between(epochs, low, high, color=color, alpha=0.18, linewidth=0)
        axes.plot(epochs, mean, color=color, marker=marker, markersize=4, linewidth=1.6)

    values = np.concatenate([curve.ravel() for curve in curves.values()])
    if score:
        late_values = np.concatenate([c[:, c.shape[1] // 4 :] for c in curves.values()], None)
        low, high = np.nanmin(late_values), np.nanmax(values)
        margin = max(high - low, 0.01)
        axes.set_ylim(max(low - margin / 2, 0), min(high + margin / 10, 1 + margin / 50))
        axes.yaxis.set_major_formatter(PercentFormatter(1))
    elif 0 < 10 * np.nanmin(values) < np.nanmax(values):
        axes.set_yscale("log")
        axes.yaxis.set_major_formatter("{x:g}")
        axes.minorticks_off()
    axes.xaxis.set_major_locator(MaxNLocator(6, integer=True, min_n_ticks=1))
    axes.grid(axis="y", color="0.92")
    apply_axes_style(axes)
    return figure


def _stack_column(histories: Sequence[History], column: str) -> np.ndarray:
    """Returns shape (runs, epochs), with NaN after the last epoch of a run that stopped early."""
    values = itertools.zip_longest(*(history[column] for history in histories), fillvalue=np.nan)
    return np.array(list(values), dtype=float).T


def plot_gamma(baseline: float, sweeps: Mapping[str, Mapping[float, float]], score: str) -> Figure:
    """Plots the score against gamma for each choice of sites, as in the paper's Figure 4(b)."""
    figure = Figure((5.4, 3.4), layout="constrained")
    axes = figure.add_subplot(xscale="log", xlabel="gamma", ylabel=score)
    axes.axhline(baseline, color="grey", linestyle="--", label="no penalty")
    for sites, points in sweeps.items():
        axes.plot(*zip(*sorted(points.items()), strict=True), marker="o", label=sites)
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    axes.legend(frameon=False)
    apply_axes_style(axes)
    return figure
