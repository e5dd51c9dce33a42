"""Whole models on the Triton kernels."""

import numpy as np
import pytest
import torch

from paddock.engine.executor import Segment
from paddock.engine.gpu import self_check
from paddock.engine.gpu.card import Card
from paddock.engine.gpu.kernels import attention
from paddock.engine.gpu.step import SPAN_TOKENS
from paddock.errors import ConfigurationError, NumericalError
from tests.support.checkpoints import (
    VOCABULARY_SIZE,
    edit_weights,
    make_artifact,
    make_checkpoint,
    transformers_logits,
)
from tests.support.engines import (
    Logits,
    drawn,
    engine_logits,
    generation,
    in_use,
    make_engine,
    mean_kl,
    run,
)
from tests.support.gpu_engines import assert_near, families, make_gpu_engine

pytestmark = pytest.mark.slow

TEXT, OTHER = np.random.default_rng(0).integers(1, VOCABULARY_SIZE, size=(2, 600)).tolist()


@pytest.mark.parametrize("family", families("gemma4_text with experts", "gpt_oss", "ministral3"))
def test_logits_are_those_of_transformers(card, checkpoint_of, artifact_of, family):
    text = TEXT[
        : 160 if family == "phi3" else 80
    ]  # past the window, and Phi-3's change of rotation
    (expected,) = transformers_logits(checkpoint_of(family), [text])
    engine = make_gpu_engine(card, artifact_of(family), sequences=128)
    assert_near(card, engine_logits(engine, text), expected)


@pytest.mark.parametrize("family", families("gemma3_text"))
def test_logits_have_the_same_bits_in_a_prompt_in_a_batch_and_in_a_reply(card, artifact_of, family):
    artifact = artifact_of(family, "q8")
    shared = TEXT[: SPAN_TOKENS + 6]
    texts = [shared + OTHER[:20], shared + OTHER[20:23], OTHER[:9]]
    engine = make_gpu_engine(card, artifact, pages=128)
    first, short = (run(engine, Logits(texts[i], len(texts[i]) - 3))[0].results for i in (0, 2))

    # Long and short segments, whose spans are folded by different kernels, and another row's place.
    again = run(engine, *(Logits(text, len(text) - 3) for text in texts[::-1]))
    np.testing.assert_array_equal(again[0].results, short)
    np.testing.assert_array_equal(again[2].results, first)
    (alone,) = run(engine, Logits(texts[1], len(texts[1]) - 1))
    np.testing.assert_array_equal(alone.results, again[1].results[-1:])
    assert in_use(engine) == 0


@pytest.mark.parametrize("family", families("llama"))
def test_candidates_are_drawn_from_the_logits_that_the_cpu_has(card, artifact_of, family):
    prompt, artifact = TEXT[:63], artifact_of(family)
    job = generation(prompt, 4, candidates=3, top_logprobs=0)
    for tokens in drawn(*run(make_gpu_engine(card, artifact), job)):
        echo = generation(prompt + [t.id for t in tokens], 0, score_prompt=True, top_logprobs=0)
        expected = run(make_engine(artifact), echo)[0].results[0].scores[-4:]
        assert_near(card, [t.logprob for t in tokens], [t.logprob for t in expected])


@pytest.mark.verify
@pytest.mark.parametrize("quantization", ["bf16", "q8", "q4"])
def test_a_wide_model_has_the_same_bits_in_steps_of_every_size(card, tmp_path, quantization):
    """On a card it has a real model's heads, and matrices that call for every tile."""
    shape = {"hidden_size": 2048, "intermediate_size": 8192, "num_attention_heads": 16}
    checkpoint = make_checkpoint(tmp_path / "model", **(shape if card.is_real else {}))
    artifact = make_artifact(checkpoint, tmp_path / "out", quantization)
    text = (TEXT * 4)[: 2040 if card.is_real else 70]

    def logits(engine):
        return np.stack(run(engine, Logits(text, len(text) - 40))[0].results)

    first, *others = (
        logits(make_gpu_engine(card, artifact, step_tokens=size))
        for size in (2048, 500, 128, 64, 30, 7)
    )
    assert mean_kl(logits(make_engine(artifact)), first) < 0.005
    for other in others:
        np.testing.assert_array_equal(other, first)


def test_overflow_fails_the_request_that_met_it_and_spoils_no_shared_page(card, tmp_path):
    checkpoint = make_checkpoint(tmp_path / "model")
    with edit_weights(checkpoint) as weights:
        weights["model.embed_tokens.weight"][0] = 1e30
    engine = make_gpu_engine(card, make_artifact(checkpoint, tmp_path / "out"))
    bad, beside = run(engine, generation([*TEXT[:8], 0, 5], 1), generation(OTHER[:4], 1))
    (after,) = run(engine, generation(TEXT[:9], 1))
    assert isinstance(bad.error, NumericalError)
    assert (beside.error, after.error, after.results[0].cached_tokens) == (None, None, 8)


def test_the_kernels_are_not_sent_outside_their_arrays(card, artifact_of):
    executor = make_gpu_engine(card, artifact_of("qwen3_5_text")).executor
    for ids, segment in [
        ([1], Segment(0, 1, 1, [64])),
        ([1], Segment(0, 1, 1, [-1])),
        ([1], Segment(2048, 1, 1, [0] * 33)),
        ([1], Segment(0, 1, 1, [0], state=99)),
        ([1], Segment(0, 1, 1, [0], snapshots=[(1, 99)])),
        ([VOCABULARY_SIZE], Segment(0, 1, 1, [0])),
        ([1] * 129, Segment(0, 129, 1, [0] * 3)),
    ]:
        with pytest.raises(ValueError, match=r"outside|too many"):
            executor.run(ids, [segment])


def test_a_card_whose_kernels_go_wrong_is_refused(card, monkeypatch):
    def run_with_a_short_window(self, launches, run=Card.run):
        for launch in launches:
            if launch.kernel is attention.attend:
                launch.arguments["window"] = 10
        run(self, launches)

    monkeypatch.setattr(Card, "run", run_with_a_short_window)
    with pytest.raises(ConfigurationError, match=r"failed their check.*% away from the CPU's"):
        self_check.checked(card)


@pytest.mark.verify
def test_the_check_allows_for_a_cards_bfloat16(card, monkeypatch):
    """The interpreter is taught that type's products and rounding, which it gets wrong."""
    if card.is_real:
        return  # the fixture has passed the check
    import dataclasses

    import ml_dtypes
    import triton.language as tl
    from triton.runtime.interpreter import InterpreterBuilder, TensorHandle
    from triton.runtime.interpreter import interpreter_builder as builder

    def cast(self, value, to, plain=InterpreterBuilder.cast_impl):
        if to.scalar == tl.bfloat16:
            return TensorHandle(value.data.astype(ml_dtypes.bfloat16).view(np.uint16), tl.bfloat16)
        if value.dtype.scalar == tl.bfloat16:
            value = TensorHandle(value.data.view(ml_dtypes.bfloat16).astype(np.float32), tl.float32)
        return plain(self, value, to)

    def dot(a, b, *rest, plain=builder.create_dot):
        if a.dtype.scalar == tl.bfloat16:
            a, b = cast(builder, a, tl.float32), cast(builder, b, tl.float32)
        return plain(a, b, *rest)

    monkeypatch.setattr(InterpreterBuilder, "cast_impl", cast)
    monkeypatch.setattr(builder, "create_dot", dot)
    monkeypatch.setattr(self_check, "_TOLERANCE", self_check._TOLERANCE / 2)
    assert (
        self_check.checked(dataclasses.replace(card, operand=torch.bfloat16)).operand.itemsize == 2
    )
