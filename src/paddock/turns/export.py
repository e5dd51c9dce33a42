"""What battles and stored turns teach, in the three conversational forms that TRL reads."""

import itertools
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from paddock.spec.arena import VotedBattle
from paddock.spec.character import Conversation
from paddock.spec.labelled import Labelled, Preference
from paddock.spec.turns import StoredTurn

Json = dict[str, Any]


class Said(NamedTuple):
    text: str
    model: str | None  # None: a person wrote it


class Pair(NamedTuple):
    conversation: Conversation
    chosen: Said
    rejected: Said
    source: str  # "people" or "judge" for a battle, or else "edit", "regeneration" or "thumbs"
    battle: VotedBattle | None = None

    @property
    def preference(self) -> Preference:
        return Preference(self.conversation, self.chosen.text, self.rejected.text)


class TrainingData:
    """Turns with tools or raw text, and those that were stopped, teach nothing here."""

    def __init__(self, battles: Iterable[VotedBattle], turns: Iterable[StoredTurn]) -> None:
        self._battles = list(filter(None, map(_pair_of, battles)))
        usable = [(each, each.conversation) for each in turns if each.is_whole]
        self._turns = [(turn, asked) for turn, asked in usable if asked and asked.chat_history]

    def pairs(self) -> Iterator[Pair]:
        """The same two replies of turns make one pair, however many signs point to it."""
        yield from self._battles
        of_turns = {pair.preference: pair for pair in self._pairs_of_turns()}
        yield from (pair for pair in of_turns.values() if pair.chosen.text != pair.rejected.text)

    def thumbs(self) -> Iterator[Labelled]:
        for turn, asked in self._turns:
            if balance := _balance(turn):
                yield Labelled(asked, turn.reply, balance > 0)

    def pair_rows(self) -> Iterator[Json]:
        """For DPO and reward models."""
        for pair in self.pairs():
            yield {
                "prompt": _messages(pair.conversation),
                "chosen": _reply(pair.chosen.text),
                "rejected": _reply(pair.rejected.text),
                "chosen_model": pair.chosen.model,
                "rejected_model": pair.rejected.model,
                "source": pair.source,
                "panel": pair.battle and pair.battle.panel,
                "battle_id": pair.battle and pair.battle.battle_id,
            }

    def label_rows(self) -> Iterator[Json]:
        """For KTO. A battle's winner and an edited reply are good, and a battle's loser is bad."""
        sides = (
            Labelled(pair.conversation, said.text, said is pair.chosen)
            for pair in self._battles
            for said in (pair.chosen, pair.rejected)
        )
        edits = (Labelled(asked, x, True) for turn, asked in self._turns for x in _edit(turn))
        for each in itertools.chain(sides, self.thumbs(), edits):
            prompt = _messages(each.conversation)
            yield {"prompt": prompt, "completion": _reply(each.reply), "label": each.is_good}

    def conversation_rows(self) -> Iterator[Json]:
        """For fine-tuning: each winner, each edit, and each other reply that is worth copying."""
        ends = [(pair.conversation, pair.chosen.text) for pair in self._battles]
        for turn, asked in self._turns:
            ends += ((asked, x) for x in _edit(turn) or [turn.reply] * _is_exemplary(turn))
        for conversation, reply in dict.fromkeys(ends):
            if reply.strip():
                yield {"messages": _messages(conversation) + _reply(reply)}

    def _pairs_of_turns(self) -> Iterator[Pair]:
        alike = defaultdict(list)
        for turn, asked in self._turns:
            alike[asked].append(turn)
        for asked, turns in alike.items():
            # Each is used once, or a common greeting would make most of the pairs.
            up, down = ([_said(t) for t in turns if sign * _balance(t) > 0] for sign in (1, -1))
            yield from (Pair(asked, *pair, "thumbs") for pair in zip(up, down, strict=False))
            kept = {turn.reply_id: turn for turn in turns if _balance(turn) >= 0}
            for turn in turns:
                later = (each.replaced_by for each in turn.feedback if _balance(turn) <= 0)
                for new in filter(None, map(kept.get, filter(None, later))):
                    yield Pair(asked, _said(new), _said(turn), "regeneration")
                yield from (Pair(asked, Said(x, None), _said(turn), "edit") for x in _edit(turn))


def _pair_of(battle: VotedBattle) -> Pair | None:
    """Ties and equal replies teach nothing."""
    if battle.winner == "tie" or battle.left_reply == battle.right_reply:
        return None
    left, right = Said(battle.left_reply, battle.left), Said(battle.right_reply, battle.right)
    chosen, rejected = (left, right) if battle.winner == "left" else (right, left)
    return Pair(battle.conversation, chosen, rejected, battle.source, battle)


def _said(turn: StoredTurn) -> Said:
    return Said(turn.reply, turn.model)


def _balance(turn: StoredTurn) -> int:
    return sum(1 if each.thumbs_up else -1 for each in turn.feedback if each.counted)


def _is_exemplary(turn: StoredTurn) -> bool:
    """People decide. Without them, a reply that a limit cut off would teach a model to break off.

    Nor is a guard's fallback the model's own. It has no reward, as a chosen candidate has.
    """
    if balance := _balance(turn):
        return balance > 0
    sent = next(each for each in turn.candidates if each.text == turn.reply)
    return sent.finish_reason != "length" and not (turn.flagged and sent.reward is None)


def _edit(turn: StoredTurn) -> Sequence[str]:
    """The latest, if there is one."""
    return [each.edited_reply for each in turn.feedback if each.edited_reply][-1:]


def _reply(text: str) -> list[Json]:
    return [{"role": "assistant", "content": text}]


def _messages(conversation: Conversation) -> list[Json]:
    system = "\n\n".join(filter(None, (conversation.memory, conversation.prompt)))
    return [{"role": "system", "content": system}] * bool(system) + [
        {"role": "user" if conversation.is_user(each) else "assistant", "content": each.message}
        for each in conversation.chat_history
    ]
