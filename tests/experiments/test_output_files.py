import pytest
from matplotlib.figure import Figure

from fvr_keras.experiments.output_files import FIGURE_MARKER, check_replaceable, save_marked_figure


@pytest.mark.parametrize("suffix", ["png", "PNG", "pdf", "svg", "eps", "jpg", "webp", "tiff"])
def test_only_marked_figures_are_replaceable(tmp_path, suffix):
    path, figure = tmp_path / f"figure.{suffix}", Figure((1, 1))
    save_marked_figure(figure, path)
    check_replaceable(path, FIGURE_MARKER)
    figure.savefig(path)
    with pytest.raises(FileExistsError, match=path.name):
        check_replaceable(path, FIGURE_MARKER)
