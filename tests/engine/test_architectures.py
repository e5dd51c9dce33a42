"""Each architecture, and each variation of its config, against transformers."""

import json
from contextlib import closing

import numpy as np
import pytest

from paddock.artifacts.reader import Artifact
from paddock.backends.native import NativeModel
from paddock.engine import _kernels
from paddock.engine.architectures import build_graph, check_supported
from paddock.errors import CheckpointError
from paddock.spec.deployment import EngineOptions
from tests.support.checkpoints import (
    SHAPE,
    VOCABULARY_SIZE,
    make_artifact,
    make_checkpoint,
    transformers_logits,
)
from tests.support.engines import engine_logits, make_engine, mean_kl

TOKENS = np.random.default_rng(0).integers(VOCABULARY_SIZE, size=200)
STRETCH = {"factor": 4.0, "original_max_position_embeddings": 512, "rope_theta": 500.0}
LLAMA3 = {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0, **STRETCH}
YARN = {"rope_type": "yarn", **STRETCH}
WINDOW = {"use_sliding_window": True, "sliding_window": 70, "max_window_layers": 1}

VARIANTS = {
    "llama": ("llama", {}),
    "tied embeddings": ("llama", {"tie_word_embeddings": True}),
    "biases": ("llama", {"attention_bias": True, "mlp_bias": True}),
    "awkward widths": ("llama", {"hidden_size": 88, "intermediate_size": 147, "vocab_size": 523}),
    "wide rotation": ("llama", {"hidden_size": 256, "intermediate_size": 1536}),
    "one kv head": ("llama", {"num_key_value_heads": 1}),
    "linear rope": ("llama", {"rope_parameters": {"rope_type": "linear", "factor": 3.0}}),
    "dynamic rope": ("llama", {"rope_parameters": {"rope_type": "dynamic", "factor": 3.0}}),
    "llama3 rope": ("llama", {"rope_parameters": LLAMA3}),
    "yarn": ("qwen2", {"rope_parameters": YARN}),
    "tuned yarn": ("qwen2", {"rope_parameters": {**YARN, "beta_fast": 8.0, "truncate": False}}),
    "yarn mscale": ("qwen2", {"rope_parameters": {**YARN, "mscale": 2.0, "mscale_all_dim": 0.5}}),
    "mistral": ("mistral", {"sliding_window": 50, "head_dim": 48}),
    "mistral without a window": ("mistral", {"sliding_window": None}),
    "qwen2": ("qwen2", {}),
    "qwen2 with a window": ("qwen2", WINDOW),
    "qwen3": ("qwen3", {}),
    "qwen3 with everything": ("qwen3", {"head_dim": 32, "attention_bias": True, **WINDOW}),
}


def assert_matches_transformers(checkpoint, artifact):
    (expected,) = transformers_logits(checkpoint, [TOKENS])
    for isa in _kernels.instruction_sets():
        actual = engine_logits(make_engine(artifact, isa=isa), TOKENS)
        # Logits reach about 5, and the KV cache keeps 13 bits.
        np.testing.assert_allclose(actual, expected, atol=0.01)
    return expected


@pytest.mark.parametrize("name", VARIANTS)
def test_logits_match_transformers(tmp_path, name):
    architecture, config = VARIANTS[name]
    checkpoint = make_checkpoint(tmp_path / "model", architecture, **config)
    exact = make_artifact(checkpoint, tmp_path / "bf16", "bf16", max_kl=1e-5)
    expected = assert_matches_transformers(checkpoint, exact)
    rounded = engine_logits(make_engine(make_artifact(checkpoint, tmp_path / "q8")), TOKENS)
    assert mean_kl(expected, rounded) < 0.005


@pytest.mark.parametrize("name", ["biases", "awkward widths", "wide rotation"])
def test_q4_is_close_and_the_same_on_every_instruction_set(tmp_path, name):
    architecture, config = VARIANTS[name]
    checkpoint = make_checkpoint(tmp_path / "model", architecture, num_hidden_layers=4, **config)
    artifact = make_artifact(checkpoint, tmp_path / "q4", "q4")
    (expected,) = transformers_logits(checkpoint, [TOKENS])
    results = [
        engine_logits(make_engine(artifact, isa=isa), TOKENS) for isa in _kernels.instruction_sets()
    ]
    assert all(0.005 < mean_kl(expected, result) < 0.15 for result in results)
    assert all(mean_kl(results[0], result) < 0.005 for result in results)


@pytest.mark.anyio
@pytest.mark.parametrize(("architecture", "labels"), [("llama", 1), ("qwen2", 2), ("qwen3", 40)])
async def test_classifiers_match_transformers(tmp_path, architecture, labels):
    import torch
    import transformers

    config = {"num_labels": labels, "pad_token_id": 0, "tie_word_embeddings": True}
    checkpoint = make_checkpoint(tmp_path / "model", architecture, **config)
    original = transformers.AutoModelForSequenceClassification.from_pretrained(
        checkpoint, dtype=torch.float32
    )
    prompts = [[*TOKENS.tolist(), *ending] for ending in ([5], [6, 7], [8, 0, 0])]
    expected = [original(torch.tensor([ids])).logits[0].tolist() for ids in prompts]
    artifact = Artifact(make_artifact(checkpoint, tmp_path / "bf16", "bf16"))
    with closing(NativeModel(artifact, EngineOptions(), VOCABULARY_SIZE)) as model:
        np.testing.assert_allclose(await model.classify(prompts), expected, atol=0.01)
        assert model.status().info.labels == tuple(original.config.id2label.values())
    rounded = Artifact(make_artifact(checkpoint, tmp_path / "q8"))
    assert 1e-7 < rounded.info.fidelity.mean_kl < 0.005


@pytest.mark.parametrize("kind_key", ["type", "rope_type"])
def test_older_rope_keys_mean_the_same(tmp_path, kind_key):
    checkpoint = make_checkpoint(tmp_path / "model")
    config = json.loads((checkpoint / "config.json").read_text())
    del config["rope_parameters"], config["head_dim"]
    config |= {"rope_theta": 777, "rope_scaling": {kind_key: "linear", "factor": 2.0}}
    (checkpoint / "config.json").write_text(json.dumps(config))
    assert_matches_transformers(checkpoint, make_artifact(checkpoint, tmp_path / "out", "bf16"))


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"model_type": "gpt2", "architectures": ["GPT2LMHeadModel"]}, "GPT2LMHeadModel"),
        ({"model_type": "mamba"}, "mamba"),
        ({"architectures": ["LlamaForTokenClassification"]}, "LlamaForTokenClassification"),
        ({"rope_scaling": {"rope_type": "longrope"}}, "longrope"),
        ({"rope_scaling": "linear"}, "rope"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ({"hidden_act": "gelu"}, "gelu"),
        ({"num_key_value_heads": 3}, "num_key_value_heads"),
        ({"num_attention_heads": 0}, "num_attention_heads"),
        ({"num_hidden_layers": 10**9}, "num_hidden_layers"),
        ({"head_dim": 512}, "head_dim"),
        ({"hidden_size": None}, "hidden_size"),
    ],
)
def test_what_the_engine_cannot_run_is_named(change, named):
    with pytest.raises(CheckpointError, match=named):
        check_supported({"model_type": "llama", **SHAPE, **change})


def test_yarn_lengthens_the_context():
    config = {"model_type": "qwen2", **SHAPE, "rope_scaling": {"type": "yarn", "factor": 4}}
    assert build_graph(config).config.trained_context == 4 * SHAPE["max_position_embeddings"]
