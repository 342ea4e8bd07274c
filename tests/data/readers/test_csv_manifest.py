import os

import numpy as np
import pytest

from fvr_keras.data import load, load_held_out
from fvr_keras.data.source import read_lines

CLEAN = "path,label\nimg/a.png,cat\nimg/b é.png,3\n"


@pytest.fixture
def write_manifest(tmp_path, write_image):
    def write(text, encoding="utf-8"):
        for value, name in enumerate(("a", "b é", "c")):
            write_image(tmp_path / f"img/{name}.png", np.full((4, 4), value))
        (tmp_path / "list.csv").write_bytes(text.encode(encoding))
        return tmp_path / "list.csv"

    return write


@pytest.mark.parametrize(
    "text",
    [
        CLEAN,
        "\ufeff" + CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        CLEAN.replace(",", ";"),
        CLEAN.replace(",", "\t"),
        CLEAN.replace(",", " , "),
        CLEAN.replace("/", "\\"),
        CLEAN.replace("3", "3.0"),
        CLEAN.replace("\n", "\n,\n\n"),
        CLEAN.replace("path,label", "File Name,CLASS"),
        "sep=,\nOur pets, 2024\n\n" + CLEAN,
        ',label,class,path\n0,"cat","x, y","img/a.png"\n1,3,,img/b é.png',
    ],
)
def test_spreadsheet_variants_match_plain_csv(write_manifest, text):
    inputs, labels = load_held_out(write_manifest(text), class_names=["cat", "3"]).read(slice(None))
    assert (inputs[:, 0, 0, 0].tolist(), labels.tolist()) == ([0, 1], [0, 1])


def test_split_column_is_used_and_labels_stay_text(write_manifest, get_label_names):
    data = load(
        write_manifest("path,label,split\nimg/a.png,007,train\nimg/b é,a,train\nc,007,Test")
    )
    assert (get_label_names(data, data.train), get_label_names(data, data.test)) == (
        ["007", "a"],
        ["007"],
    )


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "needs a header"),
        ("img/a.png,cat", "needs a header"),
        ("path,label\n", "no images"),
        ("file,class,category\nimg/a.png,a,b", "'class', 'category'"),
        (CLEAN + "img/c.png,", "line 4: needs both"),
        (CLEAN + "img/c.png,#N/A", "missing label"),
        (CLEAN + "img/c.png,cat, tabby", "Line 4 .* more cells"),
        (CLEAN + "img/c.png,Cat", "'cat' and 'Cat'|'Cat' and 'cat'"),
        (CLEAN + "img/a.png,3", "another label or split on line 2"),
        (CLEAN + 'img/c.png,"cat\nimg/d.png,cat', "quotes on line 4"),
        ('path,label,note\nimg/a.png,a,"big\nimg/c.png,b,', "quotes on line 2"),
        (CLEAN + 'img/c.png,"cat\nimg/d.png,cat"', "one line"),
        (CLEAN + "img/../img/a.png,3", "another label or split on line 2"),
        pytest.param(
            CLEAN + "C:\\x.png,3",
            "line 4: .* Windows drive",
            marks=pytest.mark.skipif(os.name == "nt", reason="there it is a path like any other"),
        ),
        (CLEAN + "x.png,3\ny.png,3", r"(?s)x\.png: No such file.*y\.png: No such file"),
        ("path,label,split\nimg/a.png,a,train\nimg/a.png,a,test", "another label or split"),
        ("path,label,split\nimg/a.png,a,1", "received '1'"),
    ],
)
def test_invalid_csv_error_names_the_cause(write_manifest, text, message):
    with pytest.raises(ValueError, match=message):
        load(write_manifest(text))


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16"])
def test_excel_encodings_are_read(write_manifest, encoding):
    path = write_manifest(CLEAN.replace("3", "œuf à 3 €"), encoding)
    assert load_held_out(path, class_names=["cat", "œuf à 3 €"]).labels.tolist() == [0, 1]


def test_utf8_with_mixed_scripts_is_not_read_as_windows_1252(tmp_path):
    lines = [f"dög/img_{row:03}.png,程浮几吊程,x,train,{row}\n" for row in range(12)]
    (tmp_path / "list.csv").write_bytes("".join(lines).encode())
    assert read_lines(tmp_path / "list.csv") == lines


def format_csv(header, *columns):
    return "\n".join([header, *(",".join(map(str, row)) for row in zip(*columns, strict=True))])


FILES = [f"{i}.png" for i in range(6)]
PETS = ["cat", "dog"] * 3


@pytest.fixture
def write_table(tmp_path, write_image):
    def write(text, names=FILES):
        for value, name in enumerate(names):
            write_image(tmp_path / name, np.full((4, 4), value))
        (tmp_path / "labels.csv").write_text(text, encoding="utf-8")
        return tmp_path / "labels.csv"

    return write


@pytest.mark.parametrize(
    ("column", "train", "test"),
    [
        ("partition", "train", "test"),
        ("Usage", "Training", "PrivateTest"),
        ("phase", "TRAIN", "dev"),
        ("anything", "train_set", "hold-out"),
        ("is_valid", "False", "True"),
        ("is_training_img", "1", "0"),
        ("test", "", "x"),
    ],
)
def test_split_column_is_detected_by_name_or_values(write_table, column, train, test):
    data = load(
        write_table(format_csv(f"path,label,{column}", FILES, PETS, [train] * 4 + [test] * 2))
    )
    assert data.test.read(slice(None))[0][:, 0, 0, 0].tolist() == [4, 5]
    assert not data.has_random_test_split


@pytest.mark.parametrize(
    ("column", "values"),
    [("partition", "001122"), ("kfold", "012012"), ("note", ["train", "test", "extra"] * 2)],
)
def test_ambiguous_split_column_raises(write_table, column, values):
    with pytest.raises(ValueError, match=f"'{column}' .* looks like a split"):
        load(write_table(format_csv(f"path,label,{column}", FILES, PETS, values)))


def test_unrelated_columns_are_not_splits(write_table):
    text = format_csv(
        "path,label,usage,seen_from", FILES, PETS, "abcabc", ["train", "car", "bus"] * 2
    )
    assert load(write_table(text)).has_random_test_split


def test_splits_are_inferred_from_paths(write_table):
    names = [f"{'train' if i < 4 else 'test'}/{i}.png" for i in range(6)]
    data = load(write_table(format_csv("path,label", names, PETS), names))
    assert data.test.read(slice(None))[0][:, 0, 0, 0].tolist() == [4, 5]


@pytest.mark.parametrize("column", ["group", "Patient ID"])
def test_group_column_is_never_divided(write_table, column):
    names = [f"{i}.png" for i in range(50)]
    subjects = np.arange(50) // 5
    data = load(
        write_table(format_csv(f"path,label,{column}", names, subjects % 2, subjects), names)
    )
    assert len(data.test) == 10
    assert not set(subjects[data.test.rows]) & set(subjects[data.train.rows])


@pytest.mark.parametrize(
    ("text", "names"),
    [
        (format_csv("id,breed", range(6), PETS), [f"train/{i}.jpg" for i in range(6)]),
        (
            format_csv("id,breed", range(6), PETS),
            [f"{p}/{n}" for p in ("train", "test") for n in FILES],
        ),
        (format_csv("Foto,Tier", FILES, PETS), [f"part_{i % 2}/{i}.png" for i in range(6)]),
        (
            format_csv("image_id,cat,dog", range(6), "101010", "010101"),
            [f"images/{n}" for n in FILES],
        ),
        (
            format_csv("path,label", [f"é/ü{n}" for n in FILES], PETS),
            [f"e\u0301/u\u0308{n}" for n in FILES],
        ),
    ],
)
def test_kaggle_style_manifests_are_read(write_table, text, names):
    split = load_held_out(write_table(text, names), class_names=["cat", "dog"])
    inputs, labels = split.read(slice(None))
    assert (inputs[:, 0, 0, 0].tolist(), labels.tolist()) == (list(range(6)), [0, 1] * 3)


@pytest.mark.parametrize(
    ("text", "names", "message"),
    [
        (format_csv("id,cat,dog", range(6), "101011", "010101"), FILES, "exactly one of"),
        (format_csv("id,breed,coat", range(6), PETS, PETS), FILES, "could be the label"),
        (
            format_csv("id,breed", range(6), PETS),
            [f"{p}/{n}" for p in "ab" for n in FILES],
            "could be",
        ),
        (format_csv("image,mask", FILES, FILES), FILES, "names masks"),
    ],
)
def test_ambiguous_manifest_raises(write_table, text, names, message):
    with pytest.raises(ValueError, match=message):
        load(write_table(text, names))


def test_error_for_many_missing_files_is_truncated(write_table):
    with pytest.raises(ValueError, match="Found 3,000") as error:
        load(
            write_table(
                format_csv("path,label", [f"gone/{i}.png" for i in range(3000)], PETS * 500)
            )
        )
    assert len(str(error.value).splitlines()) < 40
