"""Features that a chat model has for nothing once it has written a reply."""

from collections.abc import Iterator, Sequence

import numpy as np

from paddock.artifacts.reader import Artifact
from paddock.engine import _kernels, machine
from paddock.engine.architectures import build_graph
from paddock.engine.cpu.hidden_states import HiddenStates
from paddock.engine.tensors import Floats
from paddock.spec.character import Conversation
from paddock.spec.requests import ChatPrompt, Message
from paddock.text.codec import TextCodec

PROMPT_TOKENS = 700
REPLY_TOKENS = 1024


class OwnStates:
    """The last layer's states, from which it drew each token: their mean, and the final one."""

    def __init__(self, artifact: Artifact, codec: TextCodec, threads: int | None) -> None:
        pool = _kernels.Threads(machine.instruction_set(), threads or machine.usable_cores())
        graph, longest = build_graph(artifact.config), PROMPT_TOKENS + REPLY_TOKENS
        self._states, self._codec = HiddenStates(graph, artifact.tensors, pool, longest), codec

    def read(self, conversation: Conversation, replies: Sequence[str]) -> Iterator[Floats]:
        asked = ChatPrompt(messages=(Message(role="user", content=conversation.last_message),))
        prompt = self._codec.encode_chat(asked)[-PROMPT_TOKENS:]
        written = [self._codec.tokenizer.encode(each.strip())[:REPLY_TOKENS] for each in replies]
        for states in self._states.read(prompt, written):
            own = states[len(prompt) - 1 :]
            own = own / np.sqrt(np.square(own).mean(axis=1, keepdims=True))
            yield np.concatenate([own.mean(axis=0), own[-1]])[None]
