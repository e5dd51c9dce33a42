"""How each quantization profile encodes a matrix, and how far it may stray."""

from collections.abc import Callable
from dataclasses import dataclass

from paddock.engine.encodings import encode_bf16, encode_int8
from paddock.engine.graph import Graph, Linear
from paddock.engine.tensors import EncodedTensor, Floats
from paddock.prepare.basis import choose_basis
from paddock.prepare.gptq import Rounder
from paddock.spec.preparation import Quantization

Encode = Callable[[Floats], EncodedTensor]

_Q4_BITS = 4.4  # for each weight of the layers, on average; scales add a few hundredths


@dataclass(frozen=True)
class Profile:
    max_kl: float
    calibration_tokens: int
    # From rows that the op's matrix was seen to multiply, and some of its own rows.
    plan: Callable[[Graph, Linear, Floats, Floats], Encode]
    is_calibrated: bool = False


def _plan_bf16(graph: Graph, op: Linear, sources: Floats, weights: Floats) -> Encode:
    return encode_bf16


def _plan_q8(graph: Graph, op: Linear, sources: Floats, weights: Floats) -> Encode:
    basis = choose_basis(sources, weights)
    return lambda rows: encode_int8(rows, basis)


def _plan_q4(graph: Graph, op: Linear, sources: Floats, weights: Floats) -> Encode:
    if (op is graph.head and graph.labels) or op in _kept_at_8_bits(graph):
        return _plan_q8(graph, op, sources, weights)
    return Rounder(choose_basis(sources, weights), sources).encode


def _kept_at_8_bits(graph: Graph) -> list[Linear]:
    """The bits above 4 go where errors cost most: the outermost layers, then attention's inputs."""
    matrices = [op for layer in graph.layers for op in layer if isinstance(op, Linear)]
    spare = sum(op.size for op in matrices) * (_Q4_BITS - 4) / 4
    kept = []
    layers = graph.layers
    for op in dict.fromkeys([*layers[0], *layers[-1], *(layer[0] for layer in layers)]):
        if isinstance(op, Linear) and op.size <= spare:
            kept.append(op)
            spare -= op.size
    return kept


PROFILES: dict[Quantization, Profile] = {
    "q8": Profile(max_kl=0.02, calibration_tokens=192, plan=_plan_q8),
    "q4": Profile(
        max_kl=0.3,
        calibration_tokens=2048,
        plan=_plan_q4,
        is_calibrated=True,
    ),
    "bf16": Profile(max_kl=0.005, calibration_tokens=1, plan=_plan_bf16),
}
