"""A head's weights, and the folder that holds them with their card."""

from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np
import safetensors.numpy
from safetensors import SafetensorError

from paddock.engine.tensors import Floats
from paddock.errors import CheckpointError
from paddock.spec.heads import HEAD_WEIGHTS_FILE, HeadCard, Task, read_card
from paddock.spec.model_folders import HEAD_CARD_FILE
from paddock.user_files import read_bytes

MAX_WEIGHTS_BYTES = 64 * 2**20


class Network(NamedTuple):
    """Standardized features, one hidden layer, and the outputs' logits."""

    mean: Floats
    deviation: Floats
    inner: Floats  # as [feature, unit]
    inner_bias: Floats
    outer: Floats  # as [unit, output]
    outer_bias: Floats

    def __call__(self, features: Floats) -> Floats:
        units = (features - self.mean) / self.deviation @ self.inner + self.inner_bias
        logits: Floats = np.maximum(units, 0) @ self.outer + self.outer_bias
        return logits


def scored_rows(task: Task, pieces: Floats) -> Floats:
    """The rows whose lowest score is the reply's, in training as in serving."""
    return pieces.mean(axis=0, keepdims=True) if task == "reward" else pieces


@dataclass(frozen=True)
class Head:
    card: HeadCard
    network: Network

    def logits(self, pieces: Floats) -> Floats:
        """Of one reply. It is as safe as its worst piece, and as good as they are on average."""
        logits = self.network(scored_rows(self.card.task, pieces))
        worst: Floats = logits[logits[:, 0].argmin()]
        return worst

    def files(self) -> dict[str, bytes]:
        arrays = self.network._asdict() | {"inner": self.network.inner.astype(np.float16)}
        return {
            HEAD_WEIGHTS_FILE: safetensors.numpy.save(arrays),
            HEAD_CARD_FILE: f"{self.card.model_dump_json(indent=2)}\n".encode(),
        }

    @classmethod
    def read(cls, folder: Path) -> Self:
        card, path = read_card(folder), folder / HEAD_WEIGHTS_FILE
        data = read_bytes(path, what="head's weights", max_bytes=MAX_WEIGHTS_BYTES)
        try:
            arrays = safetensors.numpy.load(data)
            network = Network(**{name: each.astype(np.float32) for name, each in arrays.items()})
            with np.errstate(all="ignore"):
                trial = network(network.mean)
            is_sound = trial.shape == (len(card.outputs),) and np.isfinite(trial).all()
        except (SafetensorError, KeyError, TypeError, ValueError):
            is_sound = False
        if not is_sound:
            raise CheckpointError(f"{path} is damaged, or is another head's. Train the head again.")
        return cls(card, network)
