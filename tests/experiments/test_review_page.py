"""Tests review.html in headless Chromium, and the list that it downloads."""

import collections
import csv
import os
import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from playwright.sync_api import expect, sync_playwright

from fvr_keras.cli import main
from fvr_keras.data.splits import concatenate_splits
from fvr_keras.experiments import label_editor
from fvr_keras.experiments.review import LabelIssue, Review
from fvr_keras.experiments.review_report import write_review_html
from fvr_keras.training.engine import Engine
from fvr_keras.training.run import Run
from fvr_keras.training.settings import Settings

CLASS_NAMES = ["=1+1", "'=1+1", '<img src=x onerror=alert(1)>, "猫"', "None", "2.0"]
FILE_STEMS = ["a, b", '"quoted"', "é 鳥 #%20?", "=A1", "<!--<script>", "back\\slash", "two\nlines"]
DECODE_IMAGES = """images => Promise.all(
    images.map(image => image.decode().then(() => new URL(image.src).protocol))
)"""


@pytest.fixture(scope="module")
def browser():
    executable = shutil.which("chromium")
    if executable is None:
        (pytest.fail if os.environ.get("CI") else pytest.skip)("chromium is not on PATH")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=executable)


@pytest.fixture
def page(browser):
    errors = []
    with browser.new_context() as context:
        context.on("weberror", lambda error: errors.append(error.error))
        yield context.new_page()
    assert errors == []


def write_images(directory, class_names, seed=0):
    """Writes 14 random images per class, and returns the label of each path."""
    rng, labels = np.random.default_rng(seed), {}
    for class_index, class_name in enumerate(class_names):
        (directory / class_name).mkdir(parents=True)
        for index, stem in enumerate(FILE_STEMS * 2):
            path = directory / class_name / f"{stem} {class_index}-{index}.png"
            Image.fromarray(rng.integers(256, size=(8, 8, 3), dtype="uint8")).save(path)
            labels[str(path)] = class_name
    return labels


def open_review(page, settings, directory):
    """Opens the review of an untrained run that suggests the next class for every example."""
    job = Engine(1, quiet=True).prepare(settings)
    dataset, names = job.dataset, job.dataset.class_names
    train = dataset.train
    if dataset.validation:
        train = concatenate_splits(train, dataset.validation)
    suspects = [
        LabelIssue(train.get_example_name(i), names[label], names[(label + 1) % len(names)], 0.9, i)
        for i, label in enumerate(train.labels.tolist())
    ]
    run = Run.from_job(directory / "run", job, "run")
    review = Review(run, dataset, train, np.eye(len(names), dtype=int), [], suspects)
    write_review_html(review, directory / "review.html")
    page.goto((directory / "review.html").as_uri())
    return review


def download_list(page, directory):
    with page.expect_download() as download:
        page.get_by_role("button", name="Download CSV").click()
    path = directory / "Downloads" / download.value.suggested_filename
    download.value.save_as(path)
    return path


def get_examples(dataset):
    """Returns the split and label of each path, and the set of groups."""
    examples, groups = {}, collections.defaultdict(set)
    for split_name, split in dataset.splits.items():
        for row in split.rows:
            path = str(Path(split.names[row]).resolve())
            examples[path] = split_name, dataset.class_names[split.targets[row]]
            groups[split.groups[row]].add(path)
    return examples, set(map(frozenset, groups.values()))


def press_keys(page, *keys):
    for key in keys:
        page.keyboard.press(key)


@pytest.mark.usefixtures("skip_saved_model")
def test_review_loop_trains_on_corrected_labels(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_images(tmp_path / "photos", CLASS_NAMES)
    original_files = {path: path.read_bytes() for path in Path("photos").glob("*/*")}
    options = ["--model", "mlp:4", "--epochs", "1"]
    main(["train", "photos", *options, "--out", "run"])
    run = Run.open("run")
    dataset = run.dataset()
    # The out-of-fold predictions dispute five labels, with descending confidence.
    train, disputed = dataset.train, [0, 11, 22, 33, 44]
    logits = 8 * np.eye(5)[train.labels]
    logits[disputed] = np.roll(logits[disputed], 1, axis=1) * np.linspace(1, 0.9, 5)[:, None]
    run.write_out_of_fold_logits(train.keys[train.rows], logits)
    main(["review", "run"])

    page.goto((tmp_path / "run/review.html").as_uri())
    disputed_labels = [run.class_names[label] for label in train.labels[disputed]]
    suggested = [run.class_names[(label + 1) % 5] for label in train.labels[disputed]]
    assert page.locator(".suspect .label").all_text_contents() == disputed_labels
    press_keys(page, "a", "r", "a", "ArrowLeft", "u")
    page.reload()
    expect(page.locator("#progress")).to_have_text("1 changed, 1 kept, 3 undecided")
    page.keyboard.press("a")  # The first undecided suspect is selected.
    page.locator(".suspect").nth(3).get_by_role("button", name="Accept").click()
    other_tab = page.context.new_page()
    other_tab.goto(page.url)
    other_tab.locator(".suspect").nth(4).get_by_role("combobox").select_option("None")
    expect(page.locator(".suspect").nth(4).get_by_role("combobox")).to_have_value("None")
    path = download_list(page, tmp_path)
    main(["train", str(path), *options, "--out", "corrected"])

    expected, _ = get_examples(dataset)
    new_labels = [suggested[0], disputed_labels[1], suggested[2], suggested[3], "None"]
    for index, label in zip(disputed, new_labels, strict=True):
        expected[train.get_example_name(index)] = "train", label
    assert get_examples(Run.open("corrected").dataset())[0] == expected
    assert {path: path.read_bytes() for path in Path("photos").glob("*/*")} == original_files
    with path.open(encoding="utf-8", newline="") as file:
        assert not any(cell.startswith("=") for row in csv.reader(file) for cell in row)


def create_grouped_list(directory):
    labels = write_images(directory / "images", ["cat", "dog", "fox"])
    with (directory / "list.csv").open("w", encoding="utf-8", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(["file", "animal", "owner"])
        for index, (path, label) in enumerate(labels.items()):
            writer.writerow([os.path.relpath(path, directory), label, f"owner {index // 2}"])
    return Settings(str(directory / "list.csv"), "mlp", label_column="animal", group_column="owner")


def create_split_file(directory):
    write_images(directory, ["cat", "dog"])
    for index, path in enumerate(sorted(directory.glob("*/*"))):
        path.rename(path.with_name(f"{index}.png"))
    (directory / "parts.json").write_text('{"val": [1, 2, 20], "test": [3, 21, 22]}')
    return Settings(str(directory), "mlp", split_file="parts.json")


def create_transfer_directories(directory):
    for seed, split_name in enumerate(["train", "val", "test"]):
        write_images(directory / split_name, ["cat", "dog"], seed)
    return Settings(str(directory), "resnet18", weights="imagenet")


@pytest.mark.parametrize(
    "create_data", [create_grouped_list, create_split_file, create_transfer_directories]
)
def test_list_keeps_splits_and_groups_when_every_label_changes(page, tmp_path, create_data):
    settings = create_data(tmp_path / "data")
    review = open_review(page, settings, tmp_path)
    page.once("dialog", lambda dialog: dialog.accept())
    page.get_by_role("button", name="Accept all undecided").click()
    path = download_list(page, tmp_path)

    # Without transfer learning, a validation split is not merged into the training split.
    engine = Engine(1, quiet=True)
    expected, expected_groups = get_examples(
        engine.prepare(settings.replace(model="mlp", weights=None)).dataset
    )
    for suspect in review.suspects:
        expected[suspect.path] = expected[suspect.path][0], suspect.suggested
    corrected = engine.prepare(Settings(str(path), "mlp", seed=1)).dataset
    assert get_examples(corrected) == (expected, expected_groups)
    assert len(corrected.splits) == 3


def test_pages_show_every_suspect_with_its_image(page, tmp_path, monkeypatch):
    monkeypatch.setattr(label_editor, "_MAX_THUMBNAIL_BYTES", 3000)
    write_images(tmp_path / "photos", CLASS_NAMES)
    review = open_review(page, Settings(str(tmp_path / "photos"), "mlp", fraction=0.99), tmp_path)
    expect(page.locator("#editor")).to_contain_text("includes the effect of --fraction")
    names, schemes = [], set()
    for number in (1, 2, 3):
        page.get_by_label("Page", exact=True).fill(str(number))
        page.keyboard.press("Enter")
        names += page.locator(".suspect .name").all_text_contents()
        schemes |= set(page.locator(".suspect img").evaluate_all(DECODE_IMAGES))
    assert names == ["/".join(Path(suspect.path).parts[-2:]) for suspect in review.suspects]
    assert schemes == {"data:", "file:"}
    page.keyboard.press("ArrowLeft")
    expect(page.locator(".selected .name")).to_have_text(names[47])


def test_arrays_have_thousands_of_suspects_and_no_list(page, tmp_path):
    x = np.random.default_rng(0).normal(size=(5000, 2))
    np.savez(tmp_path / "data.npz", x=x, y=np.arange(5000) % 2)
    review = open_review(page, Settings(str(tmp_path / "data.npz")), tmp_path)
    expect(page.locator("#no-list")).to_contain_text("no corrected list to download")
    expect(page.get_by_role("button", name="Download CSV")).to_have_count(0)
    page.get_by_label("Page", exact=True).fill("999")
    page.keyboard.press("Enter")
    expect(page.locator(".suspect .name").last).to_have_text(review.suspects[3999].path)


def test_blocked_storage_is_reported_and_decisions_still_download(page, tmp_path):
    page.add_init_script("Storage.prototype.setItem = () => { throw new Error('quota'); }")
    write_images(tmp_path / "photos", ["cat", "dog"])
    open_review(page, Settings(str(tmp_path / "photos"), "mlp"), tmp_path)
    expect(page.locator("#storage-error")).to_be_hidden()
    page.keyboard.press("a")
    expect(page.locator("#storage-error")).to_be_visible()
    assert download_list(page, tmp_path).read_text("utf-8").count(",dog,cat,train") == 1
