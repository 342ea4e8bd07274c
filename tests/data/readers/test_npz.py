import zipfile

import numpy as np
import pytest

from fvr_keras.data import load, load_held_out
from fvr_keras.data.splits import fingerprint

X = np.random.default_rng(0).integers(0, 256, (15, 10, 10, 1), np.uint8)
Y = np.arange(15) % 3


@pytest.fixture
def write_archive(tmp_path):
    def save(**arrays):
        np.savez(tmp_path / "data.npz", **arrays)
        return tmp_path / "data.npz"

    return save


@pytest.mark.parametrize(
    ("x", "y"),
    [
        (X / 255, Y),
        (X.astype(np.float16), Y.astype(np.float32)),
        (X.astype(np.uint16) * 257, Y.astype(np.uint8)),
        ((X.astype(np.uint16) * 257).astype(">u2"), Y),
        (X[..., 0], Y[:, None]),
        (np.moveaxis(X, -1, 1), np.eye(3)[Y]),
        (X.astype(np.int64), Y.astype(str)),
        (np.asfortranarray(X), Y.astype(bytes)),
    ],
)
def test_dtype_and_layout_variants_match_canonical_archive(write_archive, x, y):
    data = load(write_archive(X_train=x[:9], y_train=y[:9], X_test=x[9:], y_test=y[9:]))
    inputs, labels = data.test.read(slice(None))
    np.testing.assert_array_equal(inputs, X[9:], strict=True)
    np.testing.assert_array_equal(labels, Y[9:])
    assert data.class_names == ("0", "1", "2")


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"x": X, "y": Y.astype(object)}, "pickles"),
        ({"x": X, "y": Y - 1}, "missing label"),
        ({"x": X * np.nan, "y": Y}, "NaN"),
        ({"x": X, "y": Y[1:]}, "15 rows and y has 14"),
        ({"x": X, "y": Y + 0.5}, "whole numbers"),
        ({"x": X, "y": Y * 1e30}, "whole numbers"),
        ({"x": X, "y": Y * 1j}, "whole numbers"),
        ({"x": X[:, 0, :, 0] * 1e300, "y": Y}, "finite as float32"),
        ({"x": X, "y": np.array([b"a", b"b", b"\xe9"])[Y]}, "y must be UTF-8"),
        ({"x": X, "y": np.array(["a", "b", ""])[Y]}, "one line"),
        ({"x": X, "y": np.array(["a", "b", "b "])[Y]}, "'b' and 'b '"),
        ({"x": X, "y": np.ones((15, 3))}, "one class for each"),
        ({"x": X, "y": Y * 0}, "two or more classes"),
        ({"x": X, "y": Y + 1, "class_names": list("abc")}, "has '3'"),
        ({"x": X, "y": Y, "class_names": list("aab")}, "repeats 'a'"),
        ({"x": X.repeat(2, -1), "y": Y}, "1 or 3 channels"),
        ({"x": X, "y": Y, "x_test": X / 255, "y_test": Y}, "one scale"),
        ({"x": X, "y": Y, "x_test": X[:, 1:], "y_test": Y}, "one shape"),
        ({"x": X, "y": Y, "x_test": X}, "no y_test"),
        ({"x_test": X, "y_test": Y}, "needs a train split"),
        ({"arr_0": X}, "holds 'arr_0'"),
        ({"x": np.zeros((100_001, 1)), "y": np.arange(100_001)}, "at most 100,000 classes"),
    ],
)
def test_invalid_archive_error_names_the_cause(write_archive, arrays, message):
    with pytest.raises(ValueError, match=message):
        load(write_archive(**arrays))


def test_truncated_archive_raises(write_archive):
    path = write_archive(x=X, y=Y)
    path.write_bytes(path.read_bytes()[:500])
    with pytest.raises(ValueError, match=r"data\.npz must be written by"):
        load(path)


def test_large_integer_labels_become_class_names(write_archive):
    data = load(write_archive(x=X, y=np.array([2, 10, 10**12])[Y]))
    assert data.class_names == ("2", "10", str(10**12))


def test_data_is_converted_to_model_shape_and_classes(write_archive):
    flat = np.broadcast_to(np.arange(15, dtype=np.uint8)[:, None, None], (15, 10, 10))
    path = write_archive(x=flat, y=Y, class_names=["c", "a", "d"])
    split = load_held_out(path, image_size=(16, 20), channels=3, class_names=list("abcd"))
    inputs, labels = split.read(slice(None))
    np.testing.assert_array_equal(inputs, np.arange(15).reshape(-1, 1, 1, 1) * np.ones((16, 20, 3)))
    assert labels.tolist() == [2, 0, 3] * 5
    with pytest.raises(ValueError, match="does not know 'd'"):
        load_held_out(path, class_names=list("abc"))


@pytest.mark.parametrize("options", [{"image_size": 0}, {"image_size": 10**5}, {"channels": 4}])
def test_invalid_image_size_or_channels_raise(write_archive, options):
    with pytest.raises(ValueError, match=f"{next(iter(options))} must be"):
        load(write_archive(x=X, y=Y), **options)


def test_vectors_are_not_rescaled(write_archive):
    vectors = np.linspace(-500, 500, 30).reshape(15, 2)
    data = load(write_archive(x=vectors, y=Y))
    np.testing.assert_allclose(data.test.read(slice(None))[0], vectors[data.test.rows], rtol=1e-6)
    assert data.augmentation == ()


def test_fingerprint_detects_one_changed_pixel_or_label(write_archive):
    x, y = X.copy(), Y.copy()
    x[7, 3, 3] ^= 1
    y[0] = 1
    fingerprints = [
        fingerprint(load(write_archive(x=a, y=b))) for a, b in [(X, Y), (X, Y), (x, Y), (X, y)]
    ]
    assert fingerprints[0] == fingerprints[1]
    assert len(set(fingerprints)) == 3


@pytest.mark.parametrize("dtype", [bool, np.uint8, np.int64, float])
def test_binary_pixels_scale_to_0_and_255(write_archive, dtype):
    inputs, _ = load_held_out(write_archive(x=(X > 99).astype(dtype), y=Y)).read(slice(None))
    np.testing.assert_array_equal(inputs, (X > 99) * 255)


def test_class_names_may_be_bytes(write_archive):
    path = write_archive(x=X, y=Y, class_names=[name.encode() for name in "é猫c"])
    assert load(path).class_names == tuple("é猫c")


def test_array_larger_than_memory_raises(tmp_path):
    header = {"descr": "u1", "fortran_order": False, "shape": (2**60,)}
    with (
        zipfile.ZipFile(tmp_path / "huge.npz", "w") as zip_file,
        zip_file.open("x.npy", "w") as file,
    ):
        np.lib.format.write_array_header_1_0(file, header)
    with pytest.raises(ValueError, match="must fit in memory"):
        load(tmp_path / "huge.npz")


@pytest.mark.parametrize(
    ("data_names", "model_names"),
    [
        (["0", "1", "2"], ["two", "Zero", "one"]),
        (["0 - zero", "digit_1", "02"], ["2", "0", "1"]),
        (["Sea_lion", "CAT", "dog"], ["dog", "sea lion", "cat"]),
        (["1", "one", "a"], ["a", "1", "one"]),
    ],
)
def test_alternative_spellings_match_model_classes(write_archive, data_names, model_names):
    split = load_held_out(write_archive(x=X, y=Y, class_names=data_names), class_names=model_names)
    assert split.labels.tolist() == [1, 2, 0] * 5


@pytest.mark.parametrize(
    ("data_names", "model_names", "message"),
    [
        (["0", "1", "2"], ["cat", "dog", "eel"], "bare number.*Name the data's classes"),
        (["cat", "dog", "eel"], ["0", "1", "2"], "bare number.*had in training"),
        (["0", "01", "2"], ["0", "1", "one", "2"], "does not know '01'"),
        (["a", "b", "c"], ["A", "b", "c"], "does not know 'a'"),
    ],
)
def test_unmatched_class_error_explains_cause(write_archive, data_names, model_names, message):
    with pytest.raises(ValueError, match=message):
        load_held_out(write_archive(x=X, y=Y, class_names=data_names), class_names=model_names)
