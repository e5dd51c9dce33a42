"""What the soak's clients do, and what the server has promised them."""

import random
import shutil
import threading
import time
from collections import Counter
from contextlib import closing

from paddock import Client
from paddock.errors import PaddockError, StageError, UnavailableError
from tests.support import raw_http
from tests.support.scripted_front import KEY

RECIPE = {"generation_params": {"best_of": 2, "max_input_tokens": 96, "max_output_tokens": 8}}
LONG = {"max_tokens": 256, "ignore_eos": True}
_WORDS = ("the", "lamp", "river", "keeper", "found", "a", "cold", "letter", "naïve", "🐎")


def _text():
    return " ".join(random.choices(_WORDS, k=random.randint(3, 30)))


class Traffic:
    """The first of `models` keeps its replica, so no request to it may fail."""

    def __init__(self, url, checkpoint):
        self.client = Client(url, KEY, timeout=300, retries=0)
        self.models = []
        self.votes = {}  # by battle, those that were acknowledged
        self.submissions = {}  # the status that each should have
        self.counts = Counter()
        self.faults = []
        self._checkpoint = checkpoint
        self._counting = threading.Lock()

    def add_model(self):
        self.models.append(self.client.wait(self._submit()).submission_id)

    def attempt(self, action, *, model=None):
        """A replica that was killed excuses a 503, and nothing else."""
        model, outcome = model or random.choice(self.models), action.__name__
        try:
            action(model)
        except PaddockError as error:
            is_excused = isinstance(error, UnavailableError) and "replica" in error.message
            if not is_excused or (model == self.models[0] and action != self.vote):
                self.faults.append(f"{outcome} on {model}: {error.code}: {error.message}")
            outcome = "refused"
        with self._counting:
            self.counts[outcome] += 1

    def chat(self, model):
        "".join(self.client.chat(_text(), model=model, max_tokens=12))

    def character_chat(self, model):
        turn = {"bot_name": "Mara", "chat_history": [{"sender": "user", "message": _text()}]}
        self.client.character_chat(turn, model=model)

    def decide(self, model):
        questions = [{"id": id, "question": _text(), "options": ["yes", "no"]} for id in "abc"]
        self.client.decide_shared(_text(), questions, model=model)

    def vote(self, _model):
        voter, winner = f"{random.getrandbits(64):x}", random.choice(("left", "right", "tie"))
        battle = self.client.battle(_text(), user_id=voter)
        self.client.vote(battle.battle_id, winner, user_id=voter)
        self.votes[battle.battle_id] = winner

    def leave_a_stream(self, model):
        with closing(self.client.chat(_text(), model=model, **LONG)) as stream:
            next(stream, None)

    def leave_before_the_answer(self, model):
        body = {"model": model, "prompt": _text(), "n": 2, **LONG}
        with raw_http.post(self.client.url, "/v1/completions", body, KEY):
            time.sleep(random.uniform(0, 0.02))

    def look(self, model):
        self.client.leaderboard()
        self.client.submission(model)
        self.client.models()

    def submit(self, _model):
        """A whole life, from the upload to the teardown."""
        id = self._submit(arena=None)
        try:
            self.client.wait(id)
            self.attempt(self.chat, model=id)
        except StageError as error:
            if "replica" not in error.message:
                raise
        self.client.teardown(id)
        self.submissions[id] = "torndown"

    def answers(self, model):
        try:
            self.chat(model)
        except UnavailableError:
            return False
        return True

    def _submit(self, **fields):
        """Each has new weights, so that it is quantized anew."""
        name = f"model-{len(self.submissions)}"
        folder = shutil.copytree(self._checkpoint, self._checkpoint.with_name(name))
        with (folder / "model.safetensors").open("r+b") as weights:
            weights.seek(-2, 2)
            weights.write((0x3000 + len(self.submissions)).to_bytes(2, "little"))
        id = self.client.submit(folder, **RECIPE, **fields)
        self.submissions[id] = "deployed"
        shutil.rmtree(folder)
        return id
