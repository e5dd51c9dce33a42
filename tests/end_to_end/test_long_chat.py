"""Two real models, from submission through their profiles to a long conversation."""

import pytest

from paddock import Client, Conversation
from tests.support.checkpoints import SMOL
from tests.support.server import running_server

pytestmark = pytest.mark.verify

MODELS = (SMOL, "HuggingFaceTB/SmolLM2-360M-Instruct")
PARAMS = {"best_of": 8, "max_input_tokens": 2048, "max_output_tokens": 32}
TOPICS = ("lamp", "storm", "supply boat", "gulls", "logbook", "stairs", "fog", "wreck")


def question(turn):
    return (
        f"It is night {turn} of my stay, the wind has not dropped, and I cannot sleep for the "
        f"noise of the sea on the rocks below. While the kettle boils, tell me about the "
        f"{TOPICS[turn % len(TOPICS)]}, and what you remember of it from your first winter here."
    )


def test_two_models_are_deployed_and_profiled_and_answer_forty_turns(tmp_path):
    flags = ("--kv-cache-mb", 1024, "--target-latency", 0.1)  # a low target ends the profile early
    with running_server(None, *flags, home=tmp_path) as server, Client(server.url) as client:
        for id in [client.submit(model, generation_params=PARAMS) for model in MODELS]:
            record = client.wait(id, background=True)
            assert record.stress_check.input_tokens == 2048
            assert [each.batch_size for each in record.latencies][:2] == [1, 2]
            assert all(each.latency_p90 >= each.latency_p50 > 0 for each in record.latencies)

            chat = Conversation(memory="Mara keeps a lighthouse.", bot_name="Mara")
            replies = []
            for turn in range(40):
                chat = chat.followed_by("user", question(turn))
                replies.append(client.character_chat(chat, model=id, include_candidates=True))
                chat = chat.followed_by("Mara", replies[-1].model_output)
            assert all(each.model_output and len(each.candidates) == 8 for each in replies)
            assert 1536 < max(each.input_tokens for each in replies) <= 2048
            assert replies[-1].dropped.history_tokens > 0
            cached, read = (
                sum(getattr(r, f"{n}_tokens") for r in replies) for n in ("cached", "input")
            )
            assert cached > read / 2
            print(f"{id}: {cached / read:.0%} of the input was cached; {record.latencies}")
