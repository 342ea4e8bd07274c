import numpy as np
import pytest

from fvr_keras.training.transfer.disk_array import DiskArray


@pytest.mark.parametrize("rows", [3, -1, slice(None), slice(1, 4), np.array([6, 0, 0]), []])
def test_indexing_matches_numpy(rows):
    expected = np.random.default_rng(0).normal(size=(7, 2, 3))
    array = DiskArray((2, 3), "float16")
    array.append(expected[:4])
    assert array[0].dtype == np.float16  # A read between two writes moves the file position.
    array.append(expected[4:])
    assert array.shape == expected.shape
    np.testing.assert_array_equal(array[rows], expected[rows].astype("float16"), strict=True)
