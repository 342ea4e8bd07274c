import functools
import inspect
import re
import shlex
import tomllib
from operator import attrgetter
from pathlib import Path

import keras
import numpy as np
import pytest
import tensorflow as tf

import fvr_keras as fvr
from fvr_keras.cli import main, train_commands
from fvr_keras.training.run import Run

ROOT = Path(__file__).parents[1]
PAGES = [
    ROOT / "README.md",
    *sorted(ROOT.glob("docs/*.md")),
    *sorted(ROOT.glob("saved_models/digits_mlp/*.md")),
]


def find_code_blocks(page, language):
    return re.findall(
        rf"^```{language}\n(.*?)^```", page.read_text("utf-8"), re.DOTALL | re.MULTILINE
    )


def run_for_pages(pages):
    return pytest.mark.parametrize("page", pages, ids=lambda page: str(page.relative_to(ROOT)))


def test_readme_example_beats_the_untuned_model(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    script = "\n".join(find_code_blocks(PAGES[0], "python"))
    monkeypatch.setattr(fvr, "compare", functools.partial(fvr.compare, seeds=2))
    exec(re.sub(r"epochs=\d+", "epochs=3", script), {})  # The same calls, in a tenth of the steps.
    output = capsys.readouterr().out
    scores = re.search(r"chose nothing: accuracy ([\d.]+),.* ([\d.]+) with your config", output)
    assert float(scores[1]) > float(scores[2])


@run_for_pages([page for page in PAGES[1:] if find_code_blocks(page, "python")])
def test_python_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    exec(compile("\n".join(find_code_blocks(page, "python")), str(page), "exec"), {})


PUBLIC_NAMES = [name for name in fvr.__all__ if callable(getattr(fvr, name))]
PUBLIC_NAMES += ["models.create", "data.load", "between_class.mix_dataset"]
PUBLIC_NAMES += [
    "analysis.fisher_criterion",
    "analysis.calibration_error",
    "analysis.fit_temperature",
]


@pytest.mark.parametrize("name", PUBLIC_NAMES)
def test_docstring_example_runs(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (example,) = re.findall(r"(?s)```python\n(.*?)```", inspect.getdoc(attrgetter(name)(fvr)))
    exec(example, {"fvr": fvr, "keras": keras, "np": np, "tf": tf})


def test_architecture_table_matches_import_contract():
    (contract,) = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["importlinter"][
        "contracts"
    ]
    cells = re.findall(r"(?m)^\| (`.*?) \|", (ROOT / "docs/architecture.md").read_text("utf-8"))
    assert [" | ".join(re.findall(r"\w+", cell)) for cell in cells] == contract["layers"]


@run_for_pages(
    [page for page in PAGES if re.search(r"(?m)^fvr ", "".join(find_code_blocks(page, "sh")))]
)
def test_documented_commands_parse(page, monkeypatch):
    class ArgumentsParsed(BaseException):
        pass

    def raise_parsed(*_, **__):
        raise ArgumentsParsed

    monkeypatch.setattr(train_commands.Options, "engine", raise_parsed)
    monkeypatch.setattr(Run, "open", raise_parsed)
    for line in re.findall(
        r"(?m)^fvr (.*)", "".join(find_code_blocks(page, "sh")).replace("\\\n", "")
    ):
        with pytest.raises(ArgumentsParsed):
            main(shlex.split(line, comments=True))


@run_for_pages(PAGES)
def test_doc_links_resolve(page):
    prose = re.sub(r"(?s)```.*?```", "", page.read_text("utf-8"))
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", prose):
        target = page.parent / path if path else page
        assert target.exists()
        if anchor:
            headings = re.findall(r"(?m)^#+ (.*)", target.read_text("utf-8"))
            assert anchor in [
                re.sub(r"[^\w-]", "", heading.lower().replace(" ", "-")) for heading in headings
            ]
