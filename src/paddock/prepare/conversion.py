"""Encodes a model in one pass, with a few matrices in memory at a time.

Calibration text moves through each op in float32, and decides its encoding. Other text follows,
to measure the result.
"""

from dataclasses import replace

from paddock.artifacts.writer import ArtifactWriter
from paddock.engine import _kernels, machine
from paddock.engine.encodings import encode_embedding, encode_f32, encode_vector, fuse, join_panels
from paddock.engine.graph import Layer, Linear, Op
from paddock.engine.stepwise import StepwiseModel
from paddock.engine.tensors import EncodedTensor
from paddock.prepare.corpus import calibration_texts
from paddock.prepare.measurement import Measurement
from paddock.prepare.profiles import Profile
from paddock.prepare.samples import token_rows
from paddock.prepare.weights import Weights
from paddock.spec.preparation import Fidelity
from paddock.text.codec import TextCodec

_HEAD_ROWS_AT_ONCE = 1024


class Conversion:
    def __init__(
        self,
        weights: Weights,
        codec: TextCodec,
        profile: Profile,
        writer: ArtifactWriter,
        threads: int,
    ) -> None:
        self._graph = graph = weights.graph
        self._weights, self._profile, self._writer = weights, profile, writer
        texts = calibration_texts()
        calibrating = token_rows(codec, texts, -(-profile.calibration_tokens // len(texts)))

        table = weights.stored(graph.embedding)
        writer.add_tensor(graph.embedding, encode_embedding(table))
        executor = _kernels.Executor(machine.instruction_set(), threads)
        self._calibration = StepwiseModel(graph, table[calibrating], executor)
        self._measurement = Measurement(graph, codec, table, threads)

    def convert_layer(self, layer: Layer) -> None:
        for op in layer:
            exact = self._convert_vectors(op)
            rounded = dict(exact)
            if isinstance(op, Linear):
                fused = fuse(op, [self._weights.floats(part.weight) for part in op.projections])
                sources = self._calibration.source(op, exact)
                rounded[op.name] = self._profile.plan(self._graph, op, sources, fused)(fused)
                self._writer.add_tensor(op.name, rounded[op.name])
                exact[op.name] = encode_f32(fused)
            self._calibration.apply(op, exact)
            self._measurement.apply(op, exact, rounded)

    def convert_head(self) -> Fidelity:
        """A slice of the vocabulary at a time: whole, its logits would outweigh a layer."""
        graph, head = self._graph, self._graph.head
        (whole,) = head.projections
        vectors = self._convert_vectors(head)
        sample = self._weights.floats(whole.weight, slice(_HEAD_ROWS_AT_ONCE))
        encode = self._profile.plan(graph, head, self._calibration.source(head, vectors), sample)
        slices = []
        for first in range(0, whole.rows, _HEAD_ROWS_AT_ONCE):
            rows = self._weights.floats(whole.weight, slice(first, first + _HEAD_ROWS_AT_ONCE))
            op = replace(head, projections=(replace(whole, rows=len(rows)),))
            fused = fuse(op, [rows])
            slices.append(encode(fused))
            exact, rounded = ({op.name: each} | vectors for each in (encode_f32(fused), slices[-1]))
            self._measurement.compare(first, op, exact, rounded)
        self._writer.add_tensor(head.name, join_panels(slices))
        return self._measurement.result()

    def close(self) -> None:
        self._measurement.close()

    def _convert_vectors(self, op: Op) -> dict[str, EncodedTensor]:
        names = [name for name, _ in op.vectors(self._graph.config)]
        vectors = {name: encode_vector(self._weights.floats(name)) for name in names}
        for name, vector in vectors.items():
            self._writer.add_tensor(name, vector)
        return vectors
