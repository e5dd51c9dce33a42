"""Everything that a model's folder says about turning prompts into token ids."""

import secrets
from collections.abc import Mapping, Sequence
from datetime import datetime
from functools import cached_property
from pathlib import Path
from typing import Any, Self

from paddock.errors import CheckpointError, InvalidRequestError
from paddock.spec.requests import ChatPrompt, Message
from paddock.text.checks import check_length, check_unicode
from paddock.text.files import TextFiles
from paddock.text.prompt_format import write_messages
from paddock.text.renderer import Clock
from paddock.text.template import ChatTemplate
from paddock.text.thinking import Thinking
from paddock.text.thought_formats import ReplyStart
from paddock.text.tokenizer import Tokenizer


class TextCodec:
    """Its methods block, and are safe to call from several threads.

    Text longer than `max_characters` raises `ContextLengthError` before it is tokenized.
    """

    def __init__(
        self,
        tokenizer: Tokenizer,
        template: ChatTemplate | None,
        end_ids: frozenset[int],
        generation_defaults: Mapping[str, Any],
        end_of_scored_text: int | None,
    ) -> None:
        self.end_of_scored_text = end_of_scored_text  # what a reward model's plain text ends with
        self.generation_defaults = generation_defaults
        self.tokenizer = tokenizer
        self.end_ids = end_ids
        self.thinking = template.thinking if template else Thinking()
        self._template = template
        # A tokenizer puts its BOS before the text's own tokens, and an encoder's [SEP] after.
        bare, wrapped = tokenizer.encode("a"), tokenizer.encode("a", add_special_tokens=True)
        if not set(bare) <= set(wrapped) or max(wrapped, default=0) >= tokenizer.size:
            raise CheckpointError(
                "The post_processor in tokenizer.json drops the text, or adds a token that is not "
                "in the vocabulary. Save the tokenizer again."
            )
        self.start_ids = wrapped[: wrapped.index(bare[0])] if bare else []
        self.closing_ids = wrapped[len(self.start_ids) + len(bare) :] if bare else []

    @classmethod
    def from_folder(cls, folder: Path, clock: Clock = datetime.now) -> Self:
        """Reads a checkpoint or an artifact. Raises `CheckpointError`."""
        files = TextFiles(folder)
        named = files.named_tokens()
        tokenizer = Tokenizer(files.tokenizer_json(), named.values())
        if not files.is_classifier():
            tokenizer.check_spells_tokens()
        eos = tokenizer.token_id(named.get("eos_token", ""))
        declared = {*files.declared_end_ids(), eos}
        end_ids = frozenset(i for i in declared if i is not None and 0 <= i < tokenizer.size)
        sources = files.chat_templates()
        template = ChatTemplate(sources, named, tokenizer.literals, clock) if sources else None
        scored = eos if files.may_be_trls_reward_model() else None
        return cls(tokenizer, template, end_ids, files.generation_defaults(), scored)

    @property
    def vocabulary_size(self) -> int:
        return self.tokenizer.size

    @property
    def has_chat_template(self) -> bool:
        return self._template is not None

    @property
    def template(self) -> ChatTemplate:
        if self._template is None:
            raise InvalidRequestError(
                "This model has no chat template, so it cannot take messages. Send it a plain "
                "prompt (/v1/completions), or add a chat_template.jinja to its folder.",
                param="messages",
            )
        return self._template

    @cached_property
    def turn_end_ids(self) -> frozenset[int]:
        """`end_ids`, and the template's own ends of a turn, which many configs leave out."""
        specials = self.tokenizer.special_tokens
        ends = self._template.turn_ends(specials) if self._template else ()
        return self.end_ids | {specials[token] for token in ends}

    @cached_property
    def tokens_around_turn(self) -> int:
        """How many tokens the chat template adds to a message, rounded up."""
        user, assistant = Message(role="user", content="a"), Message(role="assistant", content="a")
        one = self.encode_chat(ChatPrompt(messages=(user,)))
        three = self.encode_chat(ChatPrompt(messages=(user, assistant, user)))
        return max(0, (len(three) - len(one) + 1) // 2 - 1)

    def check_fits(self, embeddings: int) -> None:
        if self.vocabulary_size > embeddings:
            raise CheckpointError(
                f"The tokenizer has {self.vocabulary_size} tokens and the model has embeddings for "
                f"{embeddings}. If tokens were added, call `resize_token_embeddings()` and save "
                "the model again."
            )

    def encode_text(self, text: str, max_characters: int | None = None) -> list[int]:
        """Special tokens in the text are tokens. BOS is added unless the text starts with it."""
        ids = self.encode_rendered(text, max_characters)
        has_start = ids[: len(self.start_ids)] == self.start_ids
        return ids if has_start else self.start_ids + ids

    def encode_chat(self, prompt: ChatPrompt, max_characters: int | None = None) -> list[int]:
        return self.open_reply(prompt, max_characters)[0]

    def open_reply(
        self, prompt: ChatPrompt, max_characters: int | None = None
    ) -> tuple[list[int], ReplyStart]:
        """The prompt's ids, and where they leave the model."""
        *earlier, last = prompt.messages
        if not prompt.continue_final_message:
            text = self._write(prompt, max_characters)
            start = self.thinking.reply_start(text, prompt.thinks)
        else:
            # The text is cut at a tag. The space after it shows whether the template trims.
            tag = str(secrets.randbits(128))
            tagged = last.model_copy(update={"content": f"{last.content or ''}{tag} "})
            open_ended = {"messages": (*earlier, tagged), "add_generation_prompt": False}
            whole = self._write(prompt.model_copy(update=open_ended), max_characters)
            text, found, rest = whole.partition(tag)
            if not found:
                raise InvalidRequestError(
                    "The chat template leaves out the last message, so it cannot be continued.",
                    param="continue_final_message",
                )
            text = text if rest.startswith(" ") or not last.content else text.rstrip()
            start = self.thinking.continuation(last.content or "")
        encode = self.encode_text if prompt.prompt_format else self.encode_rendered
        return encode(text, max_characters), start

    def _write(self, prompt: ChatPrompt, max_characters: int | None) -> str:
        if prompt.prompt_format is None:
            return self.template.render(prompt, max_characters)
        check_length(sum(len(m.content or "") for m in prompt.messages), max_characters)
        literals = self.tokenizer.literals

        def join(pieces: Sequence[str]) -> str:
            check_length(sum(map(len, pieces)), max_characters)
            return literals.join(pieces)

        text = write_messages(prompt.prompt_format, prompt, literals.mark, join)
        if prompt.thinks is False and prompt.add_generation_prompt:
            return self.thinking.without_thought(text, is_rendered=False)
        return text

    def encode_rendered(self, text: str, max_characters: int | None = None) -> list[int]:
        """Adds nothing: a template writes its own BOS."""
        check_length(len(text), max_characters)
        check_unicode(text, "The prompt")
        return self.tokenizer.encode(text)

    def close(self) -> None:
        if self._template is not None:
            self._template.close()
