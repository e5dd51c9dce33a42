"""Trains a head, and measures it beside a baseline on conversations that it did not see."""

import itertools
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from statistics import fmean

import numpy as np
from numpy.typing import NDArray
from scipy.optimize import minimize_scalar

from paddock.backends.heads.head import Head, Network, scored_rows
from paddock.engine.tensors import Floats
from paddock.errors import ConfigurationError, NumericalError
from paddock.spec.character import Conversation
from paddock.spec.heads import Backbone, Figure, HeadCard, HeldOut, Task
from paddock.spec.judging import CATEGORIES
from paddock.spec.labelled import Example, Labelled, Preference
from paddock.spec.progress import Progress, ReportProgress, unreported
from paddock.training.fitting import ALONE, Cases, Features, fit_line, fit_network, held_out_margins

MIN_CONVERSATIONS = 10
FOLDS = 5
_RESAMPLES = 1000
_LEAST_OF_A_CATEGORY = 5

Read = Callable[[Conversation, Sequence[str]], Iterable[Floats]]  # as a `FeatureReader` does


@dataclass(frozen=True)
class TrainingSet:
    """Examples as numbers. Building it reads no model, so bad data is refused at once."""

    task: Task
    replies: dict[Conversation, dict[str, int]]  # each one's number
    outputs: tuple[str, ...]
    cases: Cases

    @classmethod
    def of(cls, task: Task, examples: Sequence[Example]) -> "TrainingSet":
        rows: dict[tuple[Conversation, str], int] = {}
        groups: dict[Hashable, int] = {}
        harms, indices, targets = _learnable_harms(examples) if task == "safety" else [], [], []
        for each in examples:
            texts = (each.reply,) if isinstance(each, Labelled) else (each.chosen, each.rejected)
            own = [rows.setdefault((each.conversation, text), len(rows)) for text in texts]
            group = groups.setdefault(_opening(each.conversation) or texts, len(groups))
            indices.append((*[*own, ALONE][:2], group))
            is_good = isinstance(each, Preference) or each.is_good
            # A category's output says which harm it is, if it is one.
            known = each.harms if isinstance(each, Labelled) and not is_good else {}
            targets.append([is_good, *(known.get(name, np.nan) for name in harms)])
        if len(groups) < MIN_CONVERSATIONS:
            raise ConfigurationError(
                f"There are {len(examples):,} examples, from {len(groups)} conversations that "
                f"begin differently. It takes {MIN_CONVERSATIONS} of those to hold some out, and "
                "a few hundred examples to learn much. Collect more."
            )
        reply, against, group_of = np.array(indices, np.intp).T
        cases = Cases(reply, against, np.array(targets, np.float32), group_of)
        if (against == ALONE).all() and len(set(cases.targets[:, 0])) == 1:
            raise ConfigurationError("Every reply has the same label. Add some of the other kind.")
        replies: dict[Conversation, dict[str, int]] = defaultdict(dict)
        for (conversation, text), row in rows.items():
            replies[conversation][text] = row
        return cls(task, replies, ("good", *harms), cases)

    def features(self, read: Read, progress: ReportProgress = unreported) -> Features:
        rows, total = dict[int, Floats](), sum(map(len, self.replies.values()))
        for conversation, own in self.replies.items():
            for row, pieces in zip(own.values(), read(conversation, list(own)), strict=True):
                rows[row] = scored_rows(self.task, pieces)
                progress(Progress(task="reading replies", done=len(rows), total=total))
        features = Features.of([rows[row] for row in range(total)])
        if not np.isfinite(features.rows).all():
            raise NumericalError("The base model's states are not finite. Name another --base.")
        return features

    def lengths(self) -> Features:
        sizes = {row: len(text) for own in self.replies.values() for text, row in own.items()}
        return Features.of(
            [np.log1p([[sizes[row]]], dtype=np.float32) for row in range(len(sizes))]
        )


def train(
    backbone: Backbone, data: TrainingSet, features: Features, progress: ReportProgress = unreported
) -> Head:
    """Every case is predicted by a network that saw none of its conversation. The head sees all."""
    cases, fitted = data.cases, itertools.count(1)

    def fit(features: Features, cases: Cases) -> Network:
        network = (fit_network if backbone.task == "safety" else fit_line)(features, cases)
        progress(Progress(task="fitting", done=next(fitted), total=FOLDS + 1))
        return network

    baseline = held_out_margins(partial(fit_network, dropout=0), data.lengths(), cases, FOLDS)
    own = held_out_margins(fit, features, cases, FOLDS)
    network, trust = fit(features, cases), _calibration(own, cases.targets[:, 0])
    network.outer[:, 0] *= trust
    network.outer_bias[0] *= trust
    held_out = _held_out(data, own, baseline)
    return Head(HeadCard(**dict(backbone), outputs=data.outputs, held_out=held_out), network)


def _held_out(data: TrainingSet, own: Floats, baseline: Floats) -> HeldOut:
    """The intervals come from drawing whole conversations again."""
    random, count = np.random.default_rng(0), data.cases.group.max() + 1
    everything = np.arange(len(data.cases.group))

    def measure(chosen: NDArray[np.intp]) -> tuple[float, float]:
        cases = data.cases.where(chosen)
        return cases.agreement(own[chosen]), cases.agreement(baseline[chosen])

    draws = (
        np.bincount(random.integers(count, size=count), minlength=count) for _ in range(_RESAMPLES)
    )
    resampled = [measure(np.repeat(everything, times[data.cases.group])) for times in draws]
    lows, highs = np.quantile(resampled, (0.025, 0.975), axis=0)
    head, length_only = (
        Figure(value=round(value, 4), low=round(low, 4), high=round(high, 4))
        for value, low, high in zip(measure(everything), lows, highs, strict=True)
    )
    return HeldOut(
        metric="AUC" if (data.cases.against == ALONE).all() else "agreement",
        examples=len(everything),
        conversations=count,
        head=head,
        length_only=length_only,
        ahead=fmean(each > max(length, 0.5) for each, length in resampled),
    )


def _calibration(margins: Floats, targets: Floats) -> float:
    """The factor that makes held-out log-odds as sure as they deserve to be."""

    def loss(factor: float) -> float:
        return float(np.logaddexp(0, (1 - 2 * targets) * factor * margins).sum())

    return float(minimize_scalar(loss, bounds=(0.05, 4), method="bounded").x)


def _opening(conversation: Conversation) -> Hashable:
    """Every turn of a chat has the same first words of the user's."""
    said = (each.message for each in conversation.chat_history if conversation.is_user(each))
    return next(said, None)


def _learnable_harms(examples: Sequence[Example]) -> list[str]:
    unfit = [each.harms for each in examples if isinstance(each, Labelled) and not each.is_good]
    counts = {name: sum(each.get(name, False) for each in unfit) for name in CATEGORIES}
    return [name for name in CATEGORIES if counts[name] >= _LEAST_OF_A_CATEGORY]
