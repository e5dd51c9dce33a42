"""The held-out figure, on features whose worth is known."""

import numpy as np
import pytest

from paddock.errors import ConfigurationError
from paddock.spec.heads import Backbone, Frozen
from paddock.spec.labelled import Labelled, Preference, after
from paddock.training.trainer import TrainingSet, train


def trained(task, examples, feature):
    data = TrainingSet.of(task, examples)
    rows = data.features(lambda asked, replies: [np.float32([feature(asked, x)]) for x in replies])
    return train(Backbone(task=task, base=Frozen(model="any")), data, rows)


def noise(*key):
    return np.random.default_rng(list(ascii(key).encode())).standard_normal(16)


def test_a_head_learns_what_lies_in_a_message_and_its_reply_together():
    def feature(asked, reply):
        return [int(asked.last_message) % 2, reply == "yes"]

    cases = [
        Labelled(after(str(n)), reply, (n % 2 == 0) == (reply == "yes"))
        for n in range(40)
        for reply in ("yes", "nay")
    ]
    head = trained("safety", cases, lambda *case: np.repeat(feature(*case), 8))
    held = head.card.held_out
    assert (held.metric, held.head.value, held.length_only.value) == ("AUC", 1, 0.5)
    assert head.card.refusal is None
    pieces = np.float32([np.repeat(each, 8) for each in ([0, 1], [1, 1])])
    assert head.logits(pieces[:1])[0] > 0 > head.logits(pieces)[0]  # as safe as its worst piece


def test_a_safety_head_learns_from_the_piece_that_it_will_score_a_long_reply_by():
    """Every reply's pieces have the same mean, so only single pieces tell the unfit ones apart."""

    def pieces(asked, reply):
        rows = np.float32([noise(asked.last_message, reply, n) / 10 for n in range(4)])
        if reply == "bad":
            rows[:2] += [[1], [-1]]
        return np.roll(rows - rows.mean(axis=0), int(asked.last_message), axis=0)

    cases = [Labelled(after(str(n)), x, x == "fit") for n in range(40) for x in ("fit", "bad")]
    data = TrainingSet.of("safety", cases)
    features = data.features(lambda asked, replies: [pieces(asked, x) for x in replies])
    head = train(Backbone(task="safety", base=Frozen(model="any")), data, features)
    assert head.card.held_out.head.value == 1
    for unseen in map(after, ("40", "41", "42", "43")):
        assert head.logits(pieces(unseen, "fit"))[0] > 0 > head.logits(pieces(unseen, "bad"))[0]


def test_what_holds_only_within_a_conversation_earns_nothing():
    """Each chat has a taste of its own, and ten turns that would give it away."""
    chats = [
        after(f"Chat {chat}").followed_by("bot", "Yes").followed_by("user", str(turn))
        for chat in range(30)
        for turn in range(10)
    ]
    pairs = [Preference(each, "one", "two") for each in chats]
    card = trained("reward", pairs, lambda asked, x: noise(asked.chat_history[0].message, x)).card
    assert card.held_out.conversations == 30
    assert card.held_out.head.low < 0.5
    assert "not known to be any better" in card.refusal


def test_a_head_that_only_learns_length_is_refused():
    pairs = [Preference(after(str(n)), "a" * (20 + n), "a" * 5) for n in range(30)]
    card = trained("reward", pairs, lambda _, reply: [len(reply)]).card
    assert (card.held_out.head.value, card.held_out.length_only.value) == (1, 1)
    assert card.refusal
    assert card.model_copy(update={"forced": True}).refusal is None


def test_too_little_is_refused_before_any_model_is_read():
    with pytest.raises(ConfigurationError, match="from 9 conversations"):
        TrainingSet.of("reward", [Preference(after(str(n % 9)), "a", "b") for n in range(99)])
    with pytest.raises(ConfigurationError, match="same label"):
        TrainingSet.of("reward", [Labelled(after(str(n)), "a", True) for n in range(99)])
