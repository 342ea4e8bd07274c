import keras
import numpy as np
import pytest
from scipy.special import softmax
from sklearn import metrics

from fvr_keras.data.dataset import Split
from fvr_keras.training import evaluation
from fvr_keras.training.predictor import Predictor

RANDOM = np.random.default_rng(0)


def test_class_scores_match_scikit_learn_over_uneven_batches():
    logits = RANDOM.normal(size=(1500, 9)).astype("float32")
    labels = RANDOM.integers(9, size=1500)
    scores = evaluation.evaluate_split(Predictor(lambda x: x), Split.whole(logits, labels)).result()
    assert scores["accuracy"] == metrics.accuracy_score(labels, logits.argmax(1))
    recall = metrics.balanced_accuracy_score(labels, logits.argmax(axis=1))
    assert scores["balanced_accuracy"] == pytest.approx(recall)
    assert scores["top5"] == metrics.top_k_accuracy_score(labels, logits, k=5)
    assert scores["nll"] == pytest.approx(metrics.log_loss(labels, softmax(logits, 1)), rel=1e-5)


def test_batches_shrink_if_the_model_enlarges_its_inputs():
    split = Split.whole(np.zeros((40, 8, 8, 1), "uint8"), np.zeros(40, int))

    def list_batch_sizes(side):
        layers = [keras.layers.Resizing(side, side), keras.layers.GlobalMaxPooling2D()]
        model = keras.Sequential([keras.Input((8, 8, 1)), *layers])
        return [len(outputs) for outputs, _ in Predictor(model)(split)]

    assert list_batch_sizes(8) == [40]
    assert list_batch_sizes(224) == [20, 20]


def test_non_finite_logits_raise():
    split = Split.whole(np.full((2, 3), np.inf), np.zeros(2, int))
    with pytest.raises(FloatingPointError):
        evaluation.evaluate_split(Predictor(lambda x: x), split)


def test_miou_excludes_ignored_pixels_and_absent_classes():
    logits = RANDOM.normal(size=(5, 6, 7, 4)).astype("float32")
    logits[..., 3] = -9
    masks = RANDOM.choice([0, 1, 2, 255], (5, 6, 7)).astype("uint8")
    valid_mask = masks != 255
    expected = metrics.jaccard_score(
        masks[valid_mask], logits.argmax(-1)[valid_mask], average="macro"
    )
    scores = evaluation.evaluate_split(Predictor(lambda x: x), Split.whole(logits, masks)).result()
    assert scores["miou"] == pytest.approx(expected)
    probabilities = softmax(logits[valid_mask], axis=1)
    assert scores["nll"] == pytest.approx(
        metrics.log_loss(masks[valid_mask], probabilities, labels=range(4))
    )
    gaps = probabilities.max(axis=1) - (probabilities.argmax(axis=1) == masks[valid_mask])
    bin_gaps = np.histogram(probabilities.max(axis=1), 15, (0, 1), weights=gaps)[0]
    assert scores["ece"] == pytest.approx(np.abs(bin_gaps).sum() / valid_mask.sum(), abs=1e-6)
