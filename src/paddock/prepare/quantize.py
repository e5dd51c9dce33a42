"""Turns a checkpoint into an artifact in one pass, with one layer in memory at a time.

Three copies of some text move through each layer as it is encoded. Calibration text in float32
decides the encoding. Measurement text runs in float32 and on the kernels, and the two are compared
at the head, so the reported fidelity is that of the arithmetic that will serve the model.
"""

import dataclasses
import json
from contextlib import closing
from pathlib import Path

import numpy as np
from threadpoolctl import threadpool_limits

from paddock.artifacts.manifest import CONFIG_FILE, ArtifactInfo
from paddock.artifacts.writer import ArtifactWriter
from paddock.engine import machine
from paddock.engine.architectures import build_graph
from paddock.engine.encodings import encode_embedding, encode_vector, fuse, join_panels
from paddock.engine.graph import Graph, Layer, Linear, Op
from paddock.engine.stepwise import StepwiseModel
from paddock.engine.tensors import EncodedTensor, Floats
from paddock.errors import CheckpointError, FidelityError
from paddock.prepare.checkpoint import Checkpoint
from paddock.prepare.corpus import calibration_texts, measurement_texts
from paddock.prepare.fidelity import FidelityMeter
from paddock.prepare.profiles import PROFILES, Profile
from paddock.prepare.reference import Reference
from paddock.prepare.samples import token_rows
from paddock.prepare.weights import Weights
from paddock.spec.preparation import Fidelity, Progress, Quantization, ReportProgress, Source
from paddock.text.codec import TEXT_FILES, TextCodec

# Raise this when the same checkpoint would give other weights, so that artifacts are made again.
QUANTIZER_VERSION = 1

_MEASURED_TOKENS = 1536
_HEAD_ROWS_AT_ONCE = 2048


def quantize(
    source: Source,
    out: Path,
    quantization: Quantization,
    *,
    max_kl: float | None = None,
    threads: int | None = None,
    progress: ReportProgress,
) -> Fidelity:
    checkpoint = Checkpoint(source.folder)
    graph = build_graph(checkpoint.config)
    weights = Weights(checkpoint, graph)
    profile, threads = PROFILES[quantization], threads or machine.usable_cores()
    with (
        closing(TextCodec.from_folder(source.folder)) as codec,
        ArtifactWriter(out) as writer,
        threadpool_limits(threads),
        np.errstate(all="ignore"),  # overflow is reported once, by the meter
    ):
        _check_vocabulary(codec, graph)
        steps = len(graph.layers) + 1
        progress(Progress(task="quantize", done=0, total=steps))
        conversion = _Conversion(graph, weights, codec, profile, writer, threads)
        for done, layer in enumerate(graph.layers, start=1):
            conversion.convert_layer(layer)
            progress(Progress(task="quantize", done=done, total=steps))
        fidelity = conversion.convert_head()
        progress(Progress(task="quantize", done=steps, total=steps))
        check_fidelity(fidelity, quantization, max_kl)

        writer.add_file(CONFIG_FILE, json.dumps(checkpoint.config, indent=2).encode())
        for name in TEXT_FILES:
            if name != CONFIG_FILE and (source.folder / name).is_file():
                writer.add_file(name, (source.folder / name).read_bytes())
        writer.commit(
            ArtifactInfo(
                source=source.name,
                revision=source.revision,
                architecture=graph.architecture,
                parameters=weights.parameters,
                quantization=quantization,
                quantizer_version=QUANTIZER_VERSION,
                fidelity=fidelity,
            )
        )
    return fidelity


def check_fidelity(fidelity: Fidelity, quantization: Quantization, max_kl: float | None) -> None:
    limit = PROFILES[quantization].max_kl if max_kl is None else max_kl
    if fidelity.mean_kl > limit:
        finer = "" if quantization == "bf16" else "Use --quantization bf16, or "
        raise FidelityError(
            f"At {quantization} the model strays too far from the original: its mean KL divergence "
            f"is {fidelity.mean_kl:.3g} and the limit is {limit:g}. "
            + f"{finer}raise --max-kl to accept it.".capitalize()
        )


def _check_vocabulary(codec: TextCodec, graph: Graph) -> None:
    if codec.vocabulary_size > graph.config.vocab_size:
        raise CheckpointError(
            f"The tokenizer has {codec.vocabulary_size} tokens and the model has embeddings for "
            f"{graph.config.vocab_size}. If tokens were added, call `resize_token_embeddings()` "
            "and save the model again."
        )


class _Conversion:
    def __init__(
        self,
        graph: Graph,
        weights: Weights,
        codec: TextCodec,
        profile: Profile,
        writer: ArtifactWriter,
        threads: int,
    ) -> None:
        self._graph, self._weights, self._profile, self._writer = graph, weights, profile, writer
        texts = measurement_texts()
        measured = token_rows(codec, texts, -(-_MEASURED_TOKENS // len(texts)) + 1)
        calibrating = token_rows(codec, calibration_texts(), profile.calibration_length)
        inputs, self._targets = measured[:, :-1], measured[:, 1:].ravel()

        table = weights.stored(graph.embedding)
        encoded = encode_embedding(table)
        writer.add_tensor(graph.embedding, encoded)
        self._calibration = Reference(graph.config, table[calibrating].astype(np.float32))
        self._original = Reference(graph.config, table[inputs].astype(np.float32))
        self._quantized = StepwiseModel(graph, encoded, inputs, threads)

    def convert_layer(self, layer: Layer) -> None:
        tensors: dict[str, EncodedTensor] = {}
        for op in layer:
            floats = self._convert_vectors(op, tensors)
            if isinstance(op, Linear):
                floats |= {
                    part.weight: self._weights.floats(part.weight) for part in op.projections
                }
                encode = self._profile.plan(self._calibration.source(op, floats))
                tensors[op.name] = encode(fuse(op, [floats[p.weight] for p in op.projections]))
                self._writer.add_tensor(op.name, tensors[op.name])
            self._calibration.apply(op, floats)
            self._original.apply(op, floats)
        self._quantized.apply_layer(layer, tensors)

    def convert_head(self) -> Fidelity:
        """A slice of the vocabulary at a time: whole, its logits would outweigh a layer."""
        head, meter = self._graph.head, FidelityMeter(self._targets)
        (whole,) = head.projections
        tensors: dict[str, EncodedTensor] = {}
        floats = self._convert_vectors(head, tensors)
        encode = self._profile.plan(self._calibration.source(head, floats))
        source, slices = self._original.source(head, floats), []
        for first in range(0, whole.rows, _HEAD_ROWS_AT_ONCE):
            rows = self._weights.floats(whole.weight, slice(first, first + _HEAD_ROWS_AT_ONCE))
            op = dataclasses.replace(
                head, projections=(dataclasses.replace(whole, rows=len(rows)),)
            )
            slices.append(encode(fuse(op, [rows])))
            quantized = self._quantized.project(op, {**tensors, op.name: slices[-1]})
            meter.add(first, source @ rows.T, quantized)
        self._writer.add_tensor(head.name, join_panels(slices))
        return meter.result()

    def _convert_vectors(self, op: Op, tensors: dict[str, EncodedTensor]) -> dict[str, Floats]:
        floats = {name: self._weights.floats(name) for name, _ in op.vectors(self._graph.config)}
        for name, vector in floats.items():
            tensors[name] = encode_vector(vector)
            self._writer.add_tensor(name, tensors[name])
        return floats
