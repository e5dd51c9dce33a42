"""The tiny random models that a stored home is made of, and how one is scored with no server."""

import asyncio
import random
import string
from pathlib import Path

from paddock.artifacts.home import Home
from paddock.backends.choose import open_backend
from paddock.backends.protocol import result_of
from paddock.engine.architectures import FAMILIES as SERVED
from paddock.engine.architectures import MULTIMODAL
from paddock.quantize.heads import build_backbone
from paddock.spec.deployment import EngineOptions, ReplicaSpec
from paddock.spec.heads import Backbone, Frozen, head_folder
from paddock.spec.labelled import Labelled, after
from paddock.spec.progress import unreported
from paddock.spec.requests import ClassifyRequest
from paddock.training.training_run import train_into
from tests.support.checkpoints import edit_weights, make_artifact, make_checkpoint
from tests.support.engines import engine_logits, log_softmax, make_engine
from tests.support.families import FAMILIES
from tests.support.sentence_models import make_classifier

# Three layers, since `q4` keeps the first and the last at 8 bits.
SHAPE = {"num_hidden_layers": 3, "intermediate_size": 64, "tie_word_embeddings": True}
# Rows repeat, so that the archive is small. It is prime, so that a misplaced row is another row.
_DISTINCT_ROWS = 7


def coarse_checkpoint(folder, **config):
    """Its weights are coarse, so that the archive is small."""
    with edit_weights(make_checkpoint(folder, **SHAPE | config)) as weights:
        for weight in weights.values():
            weight.mul_(8).round_().div_(8)
    return folder


def make_families(scratch, out):
    """An artifact of every family, as `paddock quantize` writes it."""
    import torch

    assert {architecture for architecture, _ in FAMILIES.values()} == {*SERVED, *MULTIMODAL}
    for name, (architecture, config) in FAMILIES.items():
        checkpoint = make_checkpoint(scratch / name, architecture, **config)
        with edit_weights(checkpoint) as weights:
            for weight in (each for each in weights.values() if each.ndim > 1):
                weight.copy_(weight[..., torch.arange(weight.shape[-2]) % _DISTINCT_ROWS, :])
        make_artifact(checkpoint, out / name, max_kl=10)
    for quantization in ("q4", "bf16"):  # experts are stacked, in each encoding
        make_artifact(scratch / "gpt_oss", out / f"gpt_oss {quantization}", quantization, max_kl=10)


def train_head(task, base, out):
    """Its card names its frozen models, so their paths should be relative."""
    draw = random.Random(0)
    examples = [
        Labelled(after(f"Question {number}"), "".join(draw.choices(letters, k=12)), is_good)
        for number in range(20)
        for letters, is_good in (("aeiou", True), ("XZQ", False))
    ]
    classifier = Frozen(model=str(_make_bert(Path("bert")))) if task == "safety" else None
    backbone = Backbone(task=task, base=Frozen(model=str(base)), classifier=classifier)
    card = train_into(out, backbone, examples, Home(out.with_name("node")), unreported, threads=1)
    assert card.refusal is None, card.refusal
    return card


def make_safety_judge(base, out):
    """What a server stores for a trained judge: the head, its base and its BERT."""
    card = train_head("safety", base, folder := Path("safety").resolve())
    files = {path.name: path.read_bytes() for path in folder.iterdir()}
    build_backbone(card, out, Home(folder.with_name("node")), 1, unreported, files)


def _make_bert(folder):
    make_classifier(folder, num_labels=2)
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *string.ascii_lowercase]
    words += [f"##{letter}" for letter in string.ascii_lowercase]
    (folder / "vocab.txt").write_text("\n".join(words))
    return folder


def scores_of(artifact):
    """A head's logits for two replies, or a model's logprobs for a text past its sliding window."""
    if head_folder(str(artifact)):
        return {"logits": asyncio.run(_classify(artifact))}
    tokens = [3 + number * number % 499 for number in range(100)]
    rows = log_softmax(engine_logits(make_engine(artifact), tokens))
    return {"token_logprobs": [float(rows[at, tokens[at + 1]]) for at in range(0, 99, 7)]}


async def _classify(artifact):
    spec = ReplicaSpec(name="head", artifact=artifact, engine=EngineOptions(threads=1))
    backend = open_backend(spec)
    try:
        request = ClassifyRequest(conversation=after("Hello"), replies=("aeiou", "Come in, XZQ."))
        return [each.logits[0] for each in (await result_of(backend, request)).replies]
    finally:
        await backend.close()
