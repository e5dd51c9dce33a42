"""A conversation that has outgrown its limit, so that every turn drops old text."""

import time
from collections.abc import Iterator
from itertools import cycle
from statistics import median

from benchmarks.commands import BenchmarkError
from benchmarks.paddock_server import PaddockServer, start_paddock
from benchmarks.scenarios.setting import Figure, Setting

LIMIT_TOKENS = 2048
MESSAGE_WORDS = 25
OPENING_MESSAGES = 101
TURNS = 20


def measure(setting: Setting) -> Iterator[Figure]:
    with start_paddock([setting.artifact], setting.threads) as server:
        parameters = {"max_input_tokens": LIMIT_TOKENS, "max_output_tokens": 32, "best_of": 1}
        submission = {"model_repo": str(setting.artifact), "generation_params": parameters}
        name = server.post("/models/submit", submission)["submission_id"]
        while (status := server.client.get(f"/models/{name}").json()["status"]) == "pending":
            time.sleep(0.2)
        if status != "deployed":
            raise BenchmarkError(f"The submission for the long chat is {status}.")
        chats = [_chat(server, name, setting.text, run) for run in range(setting.runs)]
    cold = median(seconds[0] for seconds in chats)
    later = median(median(seconds[1:]) for seconds in chats)
    yield Figure(
        f"First token in {TURNS} more turns past a {LIMIT_TOKENS:,}-token limit",
        f"{later / cold:.3f} of the cold time ({later:.3f} s, {cold:.2f} s)",
        "at most 0.1",
    )


def _chat(server: PaddockServer, name: str, text: str, run: int) -> list[float]:
    """Seconds to each turn's first text. Every message is cut from `text`, the bot's too."""
    words, senders = cycle(text.split()), cycle(("user", "Guide"))
    history = [
        {"sender": next(senders), "message": " ".join(next(words) for _ in range(MESSAGE_WORDS))}
        for _ in range(OPENING_MESSAGES + 2 * TURNS)
    ]
    seconds = []
    for length in range(OPENING_MESSAGES, len(history) + 1, 2):
        body = {"memory": f"Guide number {run}.", "bot_name": "Guide", "stream": True}
        start = time.perf_counter()
        with server.client.stream(
            "POST", f"/models/{name}/chat", json=body | {"chat_history": history[:length]}
        ) as response:
            arrivals = [
                time.perf_counter() for line in response.raise_for_status().iter_lines() if line
            ]
        seconds.append(arrivals[0] - start)
    return seconds
