"""A linear probe on fixed features: shrinkage LDA that models label noise."""

import dataclasses
from typing import NamedTuple, Self

import numpy as np
from scipy import optimize
from scipy.special import softmax

from fvr_keras.data.splits import assign_folds

SHRINKAGES = (0.03, 0.1, 0.3, 0.5, 0.7, 0.9, 0.97)
MIN_LOSS_GAIN = 0.005
"""The smallest fall in validation log loss that counts as a gain."""
_MIN_FINE_TUNING_INDEX = SHRINKAGES.index(0.7)
_FOLD_COUNT = 5
_MAX_DIMENSIONS = 512
_DENOISING_ROUNDS = 2
_NEGLIGIBLE_NOISE = 0.02
_MAX_NOISE = 0.6
_DISCOUNT_HALF_LIFE = 2  # In examples, so no label of a class of three is probably wrong.
_MIN_LOG_LIKELIHOOD_GAIN = 10  # Over predicting the class frequencies.


class NoiseFit(NamedTuple):
    """The scale that calibrates scores, the fraction of wrong labels, and the resulting loss."""

    scale: float
    noise: float
    loss: float

    def can_detect_noise(self, one_hot: np.ndarray) -> bool:
        """Whether the scores beat the class frequencies. At chance, `noise` is not identifiable."""
        prior_loss = -float(np.mean(one_hot @ _compute_log_prior(one_hot)))
        return (prior_loss - self.loss) * len(one_hot) > _MIN_LOG_LIKELIHOOD_GAIN


@dataclasses.dataclass(frozen=True)
class ValidationScore:
    """The log loss of each label, at the scale and noise rate that fit a model's logits best."""

    losses: np.ndarray
    scale: float

    @classmethod
    def from_logits(cls, logits: np.ndarray, labels: np.ndarray) -> Self:
        one_hot = np.eye(logits.shape[1])[labels]
        scale, noise, _ = fit_label_noise(logits, one_hot)
        return cls(_compute_noisy_losses(scale * logits, one_hot, noise), scale)

    @property
    def loss(self) -> float:
        return float(self.losses.mean())

    def is_better_than(self, other: Self, standard_errors: float = 1) -> bool:
        """Whether the loss is lower by `standard_errors` of the paired differences."""
        gains = other.losses - self.losses
        margin = standard_errors * gains.std() / np.sqrt(len(gains))
        return bool(gains.mean() >= max(margin, MIN_LOSS_GAIN))


@dataclasses.dataclass(frozen=True)
class LinearProbe:
    """A fitted linear classifier and its cross-validation results.

    Attributes:
        fine_tuning_weights: The kernel and bias to fine-tune from, at a shrinkage of 0.7 or more.
            Less shrinkage relies on low-variance directions, which the first updates change.
        out_of_fold_logits: Each example's logits from a probe fitted without it or its group.
        posteriors: The probability of each class, given those logits and the example's label.
    """

    kernel: np.ndarray
    bias: np.ndarray
    fine_tuning_weights: tuple[np.ndarray, np.ndarray]
    shrinkage: float
    noise: float
    out_of_fold_logits: np.ndarray
    posteriors: np.ndarray

    def compute_logits(self, features: np.ndarray) -> np.ndarray:
        return features @ self.kernel + self.bias


def fit_linear_probe(
    features: np.ndarray, labels: np.ndarray, class_count: int, groups: np.ndarray | None = None
) -> LinearProbe:
    """Selects the shrinkage by cross-validation, then fits on all examples."""
    mean = features.mean(axis=0, dtype=float)
    centered = features - mean
    axes = np.linalg.eigh(centered.T @ centered)[1][:, -_MAX_DIMENSIONS:]  # Principal axes.
    x, one_hot = centered @ axes, np.eye(class_count)[labels]
    groups = np.arange(len(labels)) if groups is None else groups
    folds = _create_fold_masks(labels, groups)
    _, initial_fit = _select_shrinkage(
        _compute_out_of_fold_scores(x, one_hot, folds), one_hot, one_hot
    )
    targets, fold_targets = one_hot, None
    can_detect_noise = initial_fit.can_detect_noise(one_hot)  # Or denoising would erase all labels.
    if can_detect_noise and initial_fit.noise > _NEGLIGIBLE_NOISE:
        targets = _denoise_labels(x, one_hot, groups)
        # Denoise within each fold, or a label would leak into its own prediction through others.
        fold_targets = [_denoise_labels(x[~mask], one_hot[~mask], groups[~mask]) for mask in folds]
    scores = _compute_out_of_fold_scores(x, one_hot, folds, fold_targets)
    best_index, noise_fit = _select_shrinkage(scores, one_hot, targets)
    noise = noise_fit.noise * can_detect_noise
    discriminants = _fit_discriminants(x, targets)

    def compute_weights(index: int, calibration: NoiseFit) -> tuple[np.ndarray, np.ndarray]:
        kernel, bias = (calibration.scale * part for part in discriminants[index])
        kernel = axes @ kernel
        bias = bias + _compute_log_prior(targets) - mean @ kernel
        return kernel.astype("float32"), bias.astype("float32")

    offset, fine_tuning_fit = _select_shrinkage(scores[_MIN_FINE_TUNING_INDEX:], one_hot, targets)
    out_of_fold_logits = noise_fit.scale * scores[best_index] + _compute_log_prior(targets)
    return LinearProbe(
        *compute_weights(best_index, noise_fit),
        compute_weights(_MIN_FINE_TUNING_INDEX + offset, fine_tuning_fit),
        SHRINKAGES[best_index],
        noise,
        out_of_fold_logits,
        compute_posteriors(out_of_fold_logits, one_hot, noise),
    )


def fit_label_noise(
    scores: np.ndarray, one_hot: np.ndarray, prior: np.ndarray | float = 0.0
) -> NoiseFit:
    """Fits the scale and the noise rate that maximize the likelihood of the `one_hot` labels."""
    inverse_std = 1 / max(float(scores.std(axis=1).mean()), 1e-12)
    scores = scores.astype(float) * inverse_std

    def compute_loss(parameters: np.ndarray) -> float:
        losses = _compute_noisy_losses(
            np.exp(parameters[0]) * scores + prior, one_hot, parameters[1]
        )
        # A small penalty on the scale prevents overconfidence if there are no errors.
        return float((losses.sum() + np.exp(parameters[0]) / 4) / len(one_hot))

    max_noise = min(_MAX_NOISE, 0.9 * (1 - 1 / one_hot.shape[1]))
    best = optimize.minimize(compute_loss, [0.5, 0.1], bounds=[(-5, 4), (0, max_noise)], tol=1e-5)
    return NoiseFit(float(np.exp(best.x[0])) * inverse_std, float(best.x[1]), float(best.fun))


def compute_posteriors(logits: np.ndarray, one_hot: np.ndarray, noise: float) -> np.ndarray:
    """Returns the probability of each class, given held-out logits and a noisy label.

    A model that has not learned a class disagrees with every label of it, right or wrong. So the
    evidence against a label is discounted unless other examples with that label are recognized.
    """
    noise = max(noise, 1e-4)
    likelihoods = np.where(one_hot, 1 - noise, noise / (one_hot.shape[1] - 1))
    posteriors = softmax(logits + np.log(likelihoods), axis=1)
    labels = one_hot.argmax(axis=1)
    is_recognized = (logits - _compute_log_prior(one_hot)).argmax(axis=1) == labels
    recognized_others = (is_recognized @ one_hot)[labels] - is_recognized
    label_weights = 0.5 ** (recognized_others[:, None] / _DISCOUNT_HALF_LIFE)
    return label_weights * one_hot + (1 - label_weights) * posteriors


def _compute_noisy_losses(logits: np.ndarray, one_hot: np.ndarray, noise: float) -> np.ndarray:
    label_probabilities = (softmax(logits, axis=1) * one_hot).sum(axis=1)
    flip_probabilities = noise * (1 - label_probabilities) / (one_hot.shape[1] - 1)
    return -np.log((1 - noise) * label_probabilities + flip_probabilities + 1e-12)


def _create_fold_masks(labels: np.ndarray, groups: np.ndarray) -> list[np.ndarray]:
    count = min(_FOLD_COUNT, len(np.unique(groups)))
    fold_ids = assign_folds(labels, count, groups)
    return [fold_ids == fold for fold in range(count)]


def _fit_discriminants(x: np.ndarray, targets: np.ndarray) -> list[tuple[np.ndarray, np.ndarray]]:
    """Returns a kernel and a bias for each shrinkage. `targets` holds class probabilities."""
    sizes = targets.sum(axis=0)
    means = targets.T @ x / np.maximum(sizes, 1e-9)[:, None]
    eigenvalues, axes = np.linalg.eigh(x.T @ x - means.T * sizes @ means)
    # The lower bound handles one example per class, where the within-class variance is zero.
    isotropic_variance = max(eigenvalues.mean(), 1e-3 * np.square(x).sum() / x.shape[1], 1e-12)
    rotated_means, discriminants = axes.T @ means.T, []
    for shrinkage in SHRINKAGES:
        shrunken = (1 - shrinkage) * eigenvalues + shrinkage * isotropic_variance
        kernel = axes @ (rotated_means * (len(x) / shrunken)[:, None])
        discriminants.append((kernel, -0.5 * (kernel * means.T).sum(axis=0)))
    return discriminants


def _compute_out_of_fold_scores(
    x: np.ndarray,
    targets: np.ndarray,
    folds: list[np.ndarray],
    fold_targets: list[np.ndarray] | None = None,
) -> np.ndarray:
    """Returns out-of-fold scores by shrinkage. `fold_targets` overrides `targets` per fold."""
    scores = np.empty((len(SHRINKAGES), *targets.shape), "float32")
    for index, mask in enumerate(folds):
        train_targets = fold_targets[index] if fold_targets else targets[~mask]
        discriminants = _fit_discriminants(x[~mask], train_targets)
        scores[:, mask] = [x[mask] @ kernel + bias for kernel, bias in discriminants]
    return scores


def _select_shrinkage(
    scores: np.ndarray, one_hot: np.ndarray, targets: np.ndarray
) -> tuple[int, NoiseFit]:
    prior = _compute_log_prior(targets)
    noise_fits = [fit_label_noise(candidate, one_hot, prior) for candidate in scores]
    return min(enumerate(noise_fits), key=lambda pair: pair[1].loss)


def _denoise_labels(x: np.ndarray, one_hot: np.ndarray, groups: np.ndarray) -> np.ndarray:
    targets, folds = one_hot, _create_fold_masks(one_hot.argmax(axis=1), groups)
    for _ in range(_DENOISING_ROUNDS):
        scores = _compute_out_of_fold_scores(x, targets, folds)
        best_index, noise_fit = _select_shrinkage(scores, one_hot, targets)
        logits = noise_fit.scale * scores[best_index] + _compute_log_prior(targets)
        targets = compute_posteriors(logits, one_hot, noise_fit.noise)
    return targets


def _compute_log_prior(targets: np.ndarray) -> np.ndarray:
    return np.log((targets.sum(axis=0) + 0.5) / len(targets))
