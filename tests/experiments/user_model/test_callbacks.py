import collections
import io
import queue
import threading
from pathlib import Path

import keras
import numpy as np
import pytest
import tensorflow as tf

import fvr_keras as fvr
from fvr_keras.experiments.user_model.callbacks import copy_callbacks, restore_variables


class Tracker:
    def __init__(self):
        self.lock, self.losses = threading.Lock(), []

    def add_loss(self, epoch, logs):
        self.losses.append(logs["loss"])


class Holder(keras.callbacks.Callback):
    def __init__(self, **attributes):
        super().__init__()
        vars(self).update(attributes)


def test_copies_share_resources_but_not_state(tmp_path):
    resources = {
        "lock": threading.Lock(),
        "stop": threading.Event(),
        "messages": queue.Queue(),
        "sink": io.StringIO(),
        "writer": tf.summary.create_file_writer(str(tmp_path / "events")),
        "teacher": keras.Sequential([keras.Input((1,)), keras.layers.Dense(1)]),
        "dataset": tf.data.Dataset.range(3),
        "beta": tf.Variable(0.0),
    }
    stopping, tracker = keras.callbacks.EarlyStopping(), Tracker()
    state = {"by_name": collections.defaultdict(list, loss=[]), "best": np.zeros(2)}
    original = Holder(**resources, **state, tracker=tracker, stopping=stopping)
    hook = keras.callbacks.LambdaCallback(on_epoch_end=tracker.add_loss)
    copy, stopping_copy, hook_copy = copy_callbacks([original, stopping, hook], "run")

    copy.by_name["loss"].append(1)
    copy.best += 1
    hook_copy.on_epoch_end(0, {"loss": 2})
    assert (original.by_name, original.best.sum(), tracker.losses) == ({"loss": []}, 0, [])
    assert copy.tracker.losses == [2] and copy.tracker.lock is tracker.lock
    assert copy.stopping is stopping_copy is not stopping
    assert [name for name, value in resources.items() if getattr(copy, name) is not value] == []
    assert not Path("run").exists()


@pytest.mark.parametrize("create_variable", [keras.Variable, tf.Variable])
def test_shared_variables_are_restored(create_variable):
    callbacks = [Holder(beta=create_variable(0.5))]
    with restore_variables(callbacks):
        copy_callbacks(callbacks, "run")[0].beta.assign(2.0)
        assert callbacks[0].beta.numpy() == 2
    assert callbacks[0].beta.numpy() == 0.5


def test_paths_of_user_callback_are_redirected_and_still_readable():
    Path("images").mkdir()
    Path("images/1.png").touch()
    Path("vocabulary.txt").write_text("words")
    paths = {"vocabulary_file": "vocabulary.txt", "image_dir": "images", "target": Path("a/log")}
    (copy,) = copy_callbacks([Holder(**paths, log_path="b/log", monitor="loss")], "run")
    assert Path(copy.vocabulary_file).read_text() == "words"
    assert (copy.image_dir, copy.monitor) == ("images", "loss")
    outputs = {copy.target, Path(copy.log_path), Path(copy.vocabulary_file)}
    assert len(outputs) == 3
    assert all(path.parent.is_dir() and Path("run").absolute() in path.parents for path in outputs)


class StopAfterTwoEpochs(keras.callbacks.Callback):
    def __init__(self):
        super().__init__()
        self.losses = []

    def on_epoch_end(self, epoch, logs):
        self.losses.append(logs["loss"])
        self.model.stop_training = len(self.losses) >= 2


def test_each_run_has_its_own_state_and_files():
    def build():
        model = keras.Sequential([keras.Input((4,)), keras.layers.Dense(1)])
        model.compile("sgd", "mse")
        return model

    Path("log.csv").write_text("user data")
    callbacks = [
        StopAfterTwoEpochs(),
        keras.callbacks.ModelCheckpoint("checkpoints/{epoch}.weights.h5", save_weights_only=True),
        keras.callbacks.CSVLogger("log.csv"),
        keras.callbacks.TensorBoard("logs", write_graph=False),
        keras.callbacks.BackupAndRestore("backup", delete_checkpoint=False),
    ]
    x = np.random.default_rng(0).normal(size=(40, 4))
    options = {"methods": ["baseline"], "seeds": 2, "epochs": 5, "out": "out{1}"}
    options |= {"validation_split": 0.2, "validation_freq": 2}
    comparison = fvr.compare(build, x, x.sum(axis=1), callbacks=callbacks, **options)
    for run in comparison.runs("baseline"):
        assert run.history["epoch"] == [1, 2]
        assert np.isnan(run.history["val_loss"]).tolist() == [True, False]
        directory = run.path / "callbacks"
        expected = {"1.weights.h5", "2.weights.h5", "log.csv", "logs", "backup"}
        assert {path.name for path in directory.iterdir()} == expected
        log = np.genfromtxt(directory / "log.csv", delimiter=",", names=True)
        assert log["loss"] == pytest.approx(run.history["loss"])
    assert {path.name for path in Path().iterdir()} == {"log.csv", "out{1}"}
    assert Path("log.csv").read_text() == "user data"
