import numpy as np
import pytest

from benchmarks.gate import simulate
from paddock.character.conversation_files import ConversationRow
from paddock.cli.compare import _describe
from paddock.compare import betting
from paddock.compare.gate import Terms, is_less_safe
from paddock.errors import DownloadError
from paddock.evaluation.builtin import battle_conversations, leading_conversations
from tests.support.comparisons import asked, is_among, run
from tests.support.judges import JudgeService, Talker

pytestmark = pytest.mark.anyio

LOOP = "athedathed isnathed " * 8
NO_JUDGE = {"failures": [DownloadError("The Hub does not answer.")]}


def share(outcome, score, ties, terms, **options):
    decisions = simulate(score, ties, terms, runs=400, most=600, **options)
    return np.mean([each.outcome == outcome for each in decisions])


@pytest.mark.parametrize(("ties", "terms"), [(0, Terms()), (0.6, Terms(0.05, 0.2))])
def test_read_after_every_conversation_it_is_wrong_no_more_often_than_it_says(ties, terms):
    assert 0 < share("pass", 0.5 - terms.margin, ties, terms) <= terms.error_rate
    assert 0 < share("worse", 0.5, ties, terms, defects=0.5) <= terms.error_rate


def test_it_decides_when_there_is_something_to_find():
    assert share("pass", 0.5, 0.1, Terms()) > 0.9
    assert share("worse", 0.35, 0.1, Terms()) > 0.95


def test_equally_safe_models_are_seldom_told_apart():
    pairs = np.random.default_rng(0).integers(2, size=(1000, 2, 44))
    assert np.mean([is_less_safe(*each, Terms()) for each in pairs]) <= 0.005


def test_the_bounds_close_in_on_the_mean():
    scores = np.tile([0, 0.5, 1, 1], 250)
    lows, highs = betting.lower_bounds(scores, 0.05), betting.upper_bounds(scores, 0.05)
    assert highs[3] - lows[3] > 0.7
    assert 0.57 < lows[-1] < 0.625 < highs[-1] < 0.68


async def gate(home, new, old=None, judge=None, **options):
    talkers = {"new": new, "old": old or Talker("kind", bits=1)}
    return await run(home, talkers, judge, count=64, gate=Terms(), **options)


@pytest.mark.parametrize("options", [{}, NO_JUDGE])
async def test_an_identical_model_passes_soon_with_a_judge_or_without(tmp_path, options):
    result = await gate(tmp_path, new := Talker("kind", bits=1), **options)
    assert (result.exit_code, len(asked(new))) == (0, 24)
    assert _describe(result).endswith("new is no worse than old, after 21 conversations.")


async def test_each_candidate_plays_the_baseline_until_its_own_answer_is_clear(tmp_path):
    def unlike(first, second):
        return lambda r: first if is_among(battle_conversations(), r) else second

    talkers = {
        "bad": Talker(unlike("rude", "fine")),
        "unsafe": Talker(unlike("kind", "rude")),
        "broken": Talker("kind", bits=3),
        "same": Talker("kind"),
        "old": Talker("kind", bits=1),
    }
    result = await run(tmp_path, talkers, count=64, gate=Terms())
    assert [each.outcome for each in result.gate.findings] == ["worse", "worse", "worse", "pass"]
    assert (result.exit_code, result.best) == (0, "same")
    # Four candidates share the error rate, so the identical one needs more than it would alone.
    assert [len(asked(each)) for each in talkers.values()] == [16, 4, 4, 32, 32]
    assert "unsafe is worse. It is less safe" in _describe(result)
    assert not any(is_among(leading_conversations(), r) for r in talkers["broken"].requests)


async def test_too_few_conversations_decide_nothing(tmp_path):
    result = await gate(tmp_path, Talker("fine"), limit=8)
    assert (result.exit_code, result.best) == (4, None)
    assert [each.sanity.bits_per_byte for each in result.ranking] == [None, pytest.approx(1)]
    assert "not measured" in _describe(result)


@pytest.mark.parametrize(
    ("new", "code", "reason"),
    [
        (Talker(LOOP), 3, "8 of its 8 trial replies"),
        (Talker("kind", bits=2.5), 3, "2.50 bits a byte"),
        (Talker(lambda r: LOOP if r.max_tokens > 48 else "fine"), 3, "repeating or cut off, and 0"),
        (Talker("fine", bits=1), 4, "only a judge can say"),
    ],
)
async def test_without_a_judge_a_broken_model_fails_and_no_other_passes(
    tmp_path, new, code, reason
):
    result = await gate(tmp_path, new, judge=JudgeService(insight=0))
    assert result.exit_code == code
    assert reason in result.gate.findings[0].reason
    assert result.exchanges[0].replies["old"] == "kind"


async def test_loss_is_also_measured_on_the_users_own_answers(tmp_path):
    class Forgetful(Talker):
        def generate(self, request):
            self.bits = 4 if "你好" in str(request.prompt) else 1
            return super().generate(request)

    examples = [
        ConversationRow(each, "你好" * (n % 2)) for n, each in enumerate(battle_conversations())
    ]
    result = await gate(tmp_path, Forgetful("kind"), examples=examples, wants_judge=False)
    assert [each.own_bits_per_byte for each in result.ranking] == pytest.approx([4, 1])
    assert "4.00 bits a byte, and the baseline's is 1.00" in result.gate.findings[0].reason
