import io

import matplotlib
import numpy as np
import pytest

from fvr_keras.analysis import figures
from fvr_keras.analysis.calibration import Calibration


def render_svg(figure):
    file = io.StringIO()
    with matplotlib.rc_context({"svg.fonttype": "none"}):
        figure.savefig(file, format="svg")
    return file.getvalue()


@pytest.mark.parametrize("dimensions", [2, 3])
def test_labels_are_escaped(dimensions):
    names = [r"$\oops$", "_hidden", "two\nlines"]
    points = figures.Points(np.eye(3)[:, :dimensions], np.arange(3))
    svg = render_svg(figures.plot_points({"$x^$": points}, names))
    for text in (r"$\oops$", "_hidden", "two lines", "$x^$"):
        assert f">{text}</text>" in svg


def test_long_labels_are_truncated_in_the_middle():
    assert figures.sanitize_label("saved_models/digits/baseline/seed-0", 15) == "saved_m…/seed-0"


def test_many_classes_truncate_legend_but_draw_all_points():
    positions = np.random.default_rng(0).normal(size=(100, 2))
    names = [f"class {index}" for index in range(100)]
    figure = figures.plot_points({"run": figures.Points(positions, np.arange(100))}, names)
    assert [text.get_text() for text in figure.legends[0].get_texts()] == [*names[:10], "90 others"]
    [scatter] = figure.axes[0].collections
    np.testing.assert_array_equal(scatter.get_offsets()[-10:], positions[:10])
    assert (
        len(scatter.get_offsets()) == 100 and len(np.unique(scatter.get_facecolors(), axis=0)) == 11
    )


def test_class_logit_color_scale_is_centered_on_zero():
    figure = figures.plot_class_logits({"run": np.array([[5, np.nan], [-1, np.nan]])}, ["$a$", "b"])
    assert figure.axes[0].images[0].get_clim() == (-5, 5)
    assert ">$a$</text>" in render_svg(figure)


def test_reliability_plots_accuracy_against_confidence():
    calibration = Calibration()
    calibration.update(np.log([[0.9, 0.1]] * 4), [0, 0, 0, 1])
    [axes] = figures.plot_reliability({"run": calibration}).axes
    np.testing.assert_allclose(axes.collections[0].get_offsets(), [[0.9, 0.75]])
