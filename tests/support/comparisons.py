"""`paddock compare`'s work, over scripted models."""

from unittest.mock import patch

from paddock.character.conversation_files import ConversationRow
from paddock.compare.comparing import Plan, compare
from paddock.evaluation.builtin import battle_conversations
from paddock.spec.submission import Submission
from tests.support.judges import JudgeService
from tests.support.scripted_arena import JUDGE, JUDGE_ID
from tests.support.scripted_front import scripted_platform


class Watcher:
    def __init__(self):
        self.seconds_left = []
        self.heard = []  # what is said, and the ids of the submissions that are followed

    def advance(self, done, total, model, seconds_left):
        self.seconds_left.append(seconds_left)

    def watch(self, record):
        self.heard.append(record.submission_id)

    def say(self, text):
        self.heard.append(text)

    def progress(self, progress):
        pass


def asked(talker):
    """Its requests to answer the conversations that are compared."""
    return [each for each in talker.requests if is_among(battle_conversations(), each)]


def is_among(conversations, request):
    return request.prompt.kind == "character" and request.prompt.conversation in conversations


async def run(home, talkers, judge=None, watcher=None, *, count=20, commit=None, **options):
    """`commit` is where the Hub says that each model's branch is. Other options are the plan's."""
    async with scripted_platform(home, judge=JUDGE) as platform:
        runtime = platform.runtime
        runtime.services = {f"{name}_v{n}": talkers[name] for name in talkers for n in (1, 2, 3)}
        runtime.services[JUDGE_ID] = judge or JudgeService()
        runtime.failures, deploy = list(options.pop("failures", ())), runtime.deploy

        async def deploy_alone(spec, waiting):
            assert runtime.loaded == []
            return await deploy(spec, waiting)

        runtime.deploy, fields = deploy_alone, options.pop("fields", {})
        recipe = {"generation_params": {"best_of": 1}}
        models = {n: Submission(model_repo=n, **recipe, **fields.get(n, {})) for n in talkers}
        options.setdefault("examples", list(map(ConversationRow, battle_conversations()[:count])))
        with patch("paddock.compare.lineup.latest_commit", return_value=commit):
            return await compare(platform, Plan(models, **options), watcher or Watcher())
