import json
from contextlib import closing

import numpy as np
import pytest
from tokenizers import Tokenizer

from paddock.artifacts.reader import Artifact
from paddock.checkpoints.download import fetch
from paddock.engine.encodings import Basis
from paddock.errors import CheckpointError, FidelityError
from paddock.quantize.corpus import measurement_texts, sample_codec, token_rows
from paddock.quantize.rounding import PROFILES, Rounder
from paddock.text.codec import TextCodec
from tests.support.checkpoints import (
    CHATML,
    SMOL,
    edit_weights,
    make_artifact,
    make_checkpoint,
    transformers_logits,
)
from tests.support.engines import engine_logits, log_softmax, make_engine, mean_kl

EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"
LARGER_MODELS = {  # each with its limit on the mean KL of either kind of text at q8
    "HuggingFaceTB/SmolLM2-360M-Instruct": 0.006,
    "HuggingFaceTB/SmolLM2-1.7B-Instruct": 0.006,
    "HuggingFaceTB/SmolLM3-3B": 0.01,
    "ibm-granite/granite-3.3-2b-instruct": 0.01,
    "ibm-granite/granite-3.1-1b-a400m-instruct": 0.01,
}
# How many tokens of its own system prompt a model predicts erratically. There, noise as small as
# bf16's rounding adds from 0.0004 to 0.01 to the mean KL of transformers itself, by the seed.
ERRATIC_TOKENS = {"ibm-granite/granite-3.1-1b-a400m-instruct": 54}


@pytest.fixture
def checkpoint(tmp_path):
    return make_checkpoint(tmp_path / "model")


def edit_config(checkpoint, **changes):
    path = checkpoint / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def measured_rows(checkpoint, length):
    with closing(sample_codec(checkpoint)) as codec:
        return token_rows(codec, measurement_texts(), length)


def weights_of(artifact):
    return (artifact / "weights.bin").read_bytes()


def test_the_reported_fidelity_is_what_transformers_and_the_engine_give(tmp_path):
    checkpoint = make_checkpoint(tmp_path / "model", vocab_size=5000)  # several slices of the head
    artifact = make_artifact(checkpoint, tmp_path / "out")
    reported = Artifact(artifact).info.fidelity
    rows = measured_rows(checkpoint, reported.tokens // len(measurement_texts()) + 1)
    original = np.concatenate(transformers_logits(checkpoint, rows[:, :-1]))
    served = np.concatenate([engine_logits(make_engine(artifact), row) for row in rows[:, :-1]])
    loss = (log_softmax(original) - log_softmax(served))[np.arange(len(served)), rows[:, 1:].flat]
    assert reported.tokens == len(served) >= 1536
    assert reported.mean_kl == pytest.approx(mean_kl(original, served), rel=0.01)
    agreement = np.mean(original.argmax(1) == served.argmax(1))
    assert reported.top1_agreement == pytest.approx(agreement, abs=2e-3)
    assert reported.perplexity_ratio == pytest.approx(np.exp(loss.mean()), abs=1e-4)


def test_a_template_that_writes_the_time_gives_the_same_artifact_twice(checkpoint, tmp_path):
    (checkpoint / "chat_template.jinja").write_text("{{ strftime_now('%f') }}" + CHATML)
    first, second = (make_artifact(checkpoint, tmp_path / name) for name in "ab")
    assert weights_of(first) == weights_of(second)
    assert Artifact(first).info == Artifact(second).info


def test_a_model_past_the_limit_fails_and_leaves_nothing(checkpoint, tmp_path):
    with pytest.raises(FidelityError, match=r"the limit is 1e-09.*--quantization bf16"):
        make_artifact(checkpoint, tmp_path / "out", max_kl=1e-9)
    assert list(tmp_path.iterdir()) == [checkpoint]


@pytest.mark.parametrize("dtype", ["float16", "float32"])
def test_other_types_and_shards(tmp_path, dtype):
    whole = make_checkpoint(tmp_path / "whole", dtype=dtype)
    sharded = make_checkpoint(tmp_path / "sharded", dtype=dtype, shard_size="70KB")
    assert len(list(sharded.glob("*.safetensors"))) > 2
    first, second = (make_artifact(each, each / "out", max_kl=0.005) for each in (whole, sharded))
    assert weights_of(first) == weights_of(second)


def test_the_artifact_carries_the_template_and_counts_parameters(tiny_artifact):
    assert (tiny_artifact / "chat_template.jinja").read_text() == CHATML
    layer = 64 * (64 + 32 + 32 + 64) + 3 * 64 * 128 + 2 * 64
    assert Artifact(tiny_artifact).info.parameters == 2 * 512 * 64 + 2 * layer + 64


def test_tied_embeddings_load_under_either_name_or_both(tmp_path):
    checkpoint = make_checkpoint(tmp_path / "model", tie_word_embeddings=True)
    expected = weights_of(make_artifact(checkpoint, tmp_path / "embedding"))
    with edit_weights(checkpoint) as weights:
        weights[HEAD] = weights[EMBEDDING].clone()
    assert weights_of(make_artifact(checkpoint, tmp_path / "both")) == expected
    with edit_weights(checkpoint) as weights:
        del weights[EMBEDDING]
    assert weights_of(make_artifact(checkpoint, tmp_path / "head")) == expected


def test_untied_embeddings_need_a_head(checkpoint, tmp_path):
    with edit_weights(checkpoint) as weights:
        del weights[HEAD]
    with pytest.raises(CheckpointError, match=r"no lm_head.weight.*tie_word_embeddings"):
        make_artifact(checkpoint, tmp_path / "out")


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"intermediate_size": 256}, r"gate_proj.weight has the shape \[128, 64\].*\[256, 64\]"),
        ({"num_hidden_layers": 3}, "no tensor model.layers.2"),
        ({"num_hidden_layers": 1}, "model.layers.1.*would ignore"),
    ],
)
def test_a_config_that_does_not_describe_the_weights(checkpoint, tmp_path, changes, message):
    edit_config(checkpoint, **changes)
    with pytest.raises(CheckpointError, match=message):
        make_artifact(checkpoint, tmp_path / "out")


def test_gemma_3s_image_token_needs_no_embedding(checkpoint, tmp_path):
    tokenizer = Tokenizer.from_file(str(checkpoint / "tokenizer.json"))
    tokenizer.add_special_tokens(["<image_soft_token>"])
    tokenizer.save(str(checkpoint / "tokenizer.json"))
    with closing(TextCodec.from_folder(make_artifact(checkpoint, tmp_path / "out"))) as codec:
        spelled = codec.tokenizer.encode("<image_soft_token>")
        assert max(spelled) < codec.vocabulary_size == 512
        assert codec.tokenizer.decode([spelled]) == ["<image_soft_token>"]


def test_a_tokenizer_larger_than_the_model(tmp_path):
    with pytest.raises(CheckpointError, match=r"512 tokens.* 400.*resize_token_embeddings"):
        make_artifact(make_checkpoint(tmp_path / "model", vocab_size=400), tmp_path / "out")


@pytest.mark.parametrize(
    ("value", "error", "message"),
    [
        (float("nan"), CheckpointError, "up_proj.weight holds NaN"),
        (1e37, FidelityError, "overflow"),
    ],
)
def test_broken_weights_fail_and_say_why(checkpoint, tmp_path, value, error, message):
    with edit_weights(checkpoint) as weights:
        weights["model.layers.1.mlp.up_proj.weight"][3, 3] = value
    with pytest.raises(error, match=message):
        make_artifact(checkpoint, tmp_path / "out")


def test_activations_past_the_range_of_f16_are_computed_correctly(checkpoint, tmp_path):
    with edit_weights(checkpoint) as weights:
        for name in ("v_proj", "k_proj"):
            weights[f"model.layers.0.self_attn.{name}.weight"] *= 2.0**20
        weights["model.layers.0.self_attn.q_proj.weight"] /= 2.0**20
    tokens = range(100, 200)
    served = engine_logits(make_engine(make_artifact(checkpoint, tmp_path / "out")), tokens)
    assert mean_kl(transformers_logits(checkpoint, [tokens])[0], served) < 0.005


def test_calibration_lowers_the_error_on_sources_that_it_has_not_seen():
    random = np.random.default_rng(0)
    weights = random.normal(size=(64, 128)).astype(np.float32)
    mixing = random.normal(size=(128, 128)) / np.arange(1, 129)[:, None]
    seen, unseen = (random.normal(size=(2, 1000, 128)) @ mixing).astype(np.float32)
    basis = Basis(np.ones(128, np.float32), rotation=64, scale_group=128)

    def error(sources):
        arrays = Rounder(basis, sources).encode(weights).arrays
        cells = arrays["panels"].reshape(2, 16, 32, 1, 4).swapaxes(1, 2)
        indices = np.concatenate([cells & 15, cells >> 4], axis=3).reshape(64, 128)
        rounded = (arrays["levels"][indices] - 128.0) * arrays["scales"][:, None]
        return np.square(basis.sources(unseen) @ rounded.T - unseen @ weights.T).mean()

    assert error(seen) < error(np.eye(128, dtype=np.float32)) / 4


@pytest.mark.verify
def test_q4_meets_its_targets(tmp_path):
    checkpoint = fetch("HuggingFaceTB/SmolLM2-360M-Instruct", progress=lambda _: None).folder
    artifact = Artifact(make_artifact(checkpoint, tmp_path / "out", "q4"))
    engine, rows = make_engine(artifact.folder, threads=2, pages=8), measured_rows(checkpoint, 512)
    originals = zip(rows, transformers_logits(checkpoint, rows), strict=True)
    divergence = np.mean(
        [mean_kl(original, engine_logits(engine, row)) for row, original in originals]
    )
    layers = [tensor for name, tensor in artifact.tensors.items() if ".layers." in name]
    bits = 8 * sum(each.nbytes for each in layers) / sum(np.prod(each.shape) for each in layers)
    print(f"SmolLM2-360M q4: mean KL from transformers {divergence:.4f}, {bits:.2f} bits a weight")
    assert divergence <= 0.11
    assert bits <= 4.8


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model", "limit", "texts"),
    [
        (SMOL, 0.006, 2),  # one of each kind
        pytest.param(SMOL, 0.006, None, marks=pytest.mark.verify),
        *(pytest.param(*row, None, marks=pytest.mark.verify) for row in LARGER_MODELS.items()),
    ],
)
def test_q8_stays_close_to_transformers_on_chat_and_on_prose(
    smol_artifact, tmp_path, model, limit, texts
):
    checkpoint = fetch(model, progress=lambda _: None).folder
    artifact = smol_artifact if model == SMOL else make_artifact(checkpoint, tmp_path / "out")
    engine = make_engine(artifact, threads=2, pages=8)
    rows = measured_rows(checkpoint, 512)[:texts]
    divergences, whole, originals = [], [], transformers_logits(checkpoint, rows)
    for number, (row, original) in enumerate(zip(rows, originals, strict=True)):
        first = 0 if number % 2 else ERRATIC_TOKENS.get(model, 0)
        logits = engine_logits(engine, row)
        divergences.append(mean_kl(original[first:], logits[first:]))
        whole.append(mean_kl(original, logits) if first else divergences[-1])
    chat, prose = np.mean(divergences[::2]), np.mean(divergences[1::2])
    print(f"{model} q8, mean KL from transformers: chat {chat:.4f}, prose {prose:.4f}")
    assert max(chat, prose) <= limit
    assert np.mean(divergences) <= 0.01
    assert np.mean(whole) <= PROFILES["q8"].max_kl
