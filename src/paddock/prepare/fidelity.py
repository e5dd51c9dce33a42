"""Compares two models' next-token distributions, a slice of the vocabulary at a time."""

import numpy as np
from numpy.typing import NDArray

from paddock.engine.tensors import Floats
from paddock.errors import FidelityError
from paddock.spec.preparation import Fidelity


class _Softmax:
    """What is known of each token's distribution from the slices so far."""

    def __init__(self, tokens: int) -> None:
        self.largest = np.full(tokens, -np.inf, np.float32)
        self.best = np.zeros(tokens, np.intp)
        self.total = np.zeros(tokens)  # of exp(logit - largest)
        self.target_logit = np.zeros(tokens)

    def add(
        self, first_id: int, logits: Floats, targets: NDArray[np.intp]
    ) -> tuple[Floats, Floats]:
        """Returns the slice's weights, and the factor that brings earlier sums to their scale."""
        rows, best = np.arange(len(logits)), logits.argmax(axis=1)
        self.best = np.where(logits[rows, best] > self.largest, first_id + best, self.best)
        largest = np.maximum(self.largest, logits[rows, best])
        weights, factor = np.exp(logits - largest[:, None]), np.exp(self.largest - largest)
        self.total = self.total * factor + weights.sum(axis=1)
        self.largest = largest
        here = (targets >= first_id) & (targets < first_id + logits.shape[1])
        self.target_logit[here] = logits[here, targets[here] - first_id]
        return weights, factor

    @property
    def normaliser(self) -> NDArray[np.float64]:
        return np.log(self.total) + self.largest.astype(np.float64)


class FidelityMeter:
    """`targets` are the tokens that really came next."""

    def __init__(self, targets: NDArray[np.intp]) -> None:
        self._targets = targets
        self._original, self._quantized = _Softmax(len(targets)), _Softmax(len(targets))
        self._weighted_gap = np.zeros(len(targets))

    def add(self, first_id: int, original: Floats, quantized: Floats) -> None:
        weights, factor = self._original.add(first_id, original, self._targets)
        self._quantized.add(first_id, quantized, self._targets)
        self._weighted_gap = self._weighted_gap * factor + np.vecdot(weights, original - quantized)

    def result(self) -> Fidelity:
        original, quantized = self._original, self._quantized
        shift = quantized.normaliser - original.normaliser
        mean_kl = float(np.mean(self._weighted_gap / original.total + shift))
        ratio = float(np.exp(np.mean(original.target_logit - quantized.target_logit + shift)))
        if not np.isfinite([mean_kl, ratio]).all():
            raise FidelityError(
                "The model's activations overflow on ordinary text. The checkpoint is probably "
                "damaged, or its training diverged: try an earlier one."
            )
        return Fidelity(
            mean_kl=max(mean_kl, 0),
            top1_agreement=float(np.mean(original.best == quantized.best)),
            perplexity_ratio=ratio,
            tokens=len(self._targets),
        )


class LabelMeter:
    """For a classifier, whose right answers are taken to be the original's own."""

    def __init__(self) -> None:
        self._slices: list[Floats] = []

    def add(self, first_id: int, original: Floats, quantized: Floats) -> None:
        self._slices.append(np.stack([original, quantized]))

    def result(self) -> Fidelity:
        logits = np.concatenate(self._slices, axis=2)
        if logits.shape[2] == 1:  # a reward is a log of odds, so it is compared with 0
            logits = np.pad(logits, [(0, 0), (0, 0), (1, 0)])
        meter = FidelityMeter(logits[0].argmax(axis=1))
        meter.add(0, *logits)
        return meter.result()
