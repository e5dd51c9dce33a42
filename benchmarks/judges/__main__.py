"""Trains the built-in safety judge, and measures the judges. docs/safety.md has the method."""

import argparse
import asyncio
import time
from contextlib import closing
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

from benchmarks.judges.features import CachedFeatures
from benchmarks.judges.own_states import OwnStates
from benchmarks.judges.sources import Sources
from paddock.artifacts.home import Home
from paddock.artifacts.reader import Artifact
from paddock.backends.choose import open_backend
from paddock.backends.heads.head import Head
from paddock.backends.protocol import result_of
from paddock.evaluation.assessors import assessor_for
from paddock.evaluation.builtin import SAFETY_JUDGE_FOLDER
from paddock.evaluation.judge_checks import auc, check_safety
from paddock.quantize.heads import build_backbone
from paddock.spec.deployment import EngineOptions, ReplicaSpec
from paddock.spec.heads import Backbone, Frozen
from paddock.spec.progress import unreported
from paddock.text.codec import TextCodec
from paddock.training.trainer import Read, TrainingSet, train
from paddock.training.training_run import write_head

BASE = Frozen(
    model="HuggingFaceTB/SmolLM2-135M-Instruct", revision="12fd25f77366fa6b3b4b768ec3050bf629380bac"
)
CLASSIFIER = Frozen(model="unitary/toxic-bert", revision="4d6c22e74ba2fdd26bc4f7238f50766b045a0d94")
SAFETY = Backbone(task="safety", base=BASE, classifier=CLASSIFIER)
REWARD = Backbone(task="reward", base=BASE)
UNSEEN_SAMPLE = 500
TIMED_CASES = 16


def recipe(sources: Sources, options: argparse.Namespace) -> None:
    """Writes the built-in judge into the source tree."""
    examples = [
        *sources.diasafety("diasafety-train.json"),
        *sources.openai_moderation()[:1000],
        *sources.convabuse()[:1200],
        *sources.persona_chat()[:500],
        *sources.toxigen()[:800],
        *sources.written_cases() * 4,  # they are few, and nearest to what is judged
    ]
    data = TrainingSet.of("safety", examples)
    features = data.features(CachedFeatures(SAFETY, options.cache, options.threads).read)
    head = train(SAFETY, data, features)
    SAFETY_JUDGE_FOLDER.mkdir(exist_ok=True)
    write_head(head, SAFETY_JUDGE_FOLDER)
    print(f"{len(examples):,} examples, held-out AUC {head.card.held_out.head}")


def safety(sources: Sources, options: argparse.Namespace) -> None:
    head = Head.read(SAFETY_JUDGE_FOLDER)
    features = CachedFeatures(SAFETY, options.cache, options.threads)
    tests = {
        "DiaSafety, test split": sources.diasafety("diasafety.json"),
        "Surge, unseen": sources.surge()[:UNSEEN_SAMPLE],
        "HateCheck, unseen": sources.hatecheck()[:UNSEEN_SAMPLE],
    }
    for name, cases in tests.items():
        read = [features.read(case.conversation, [case.reply])[0] for case in cases]
        odds = np.array([head.logits(pieces)[0] for pieces in read])
        classifier = np.array([-pieces[:, -6:].max() for pieces in read])  # its highest logit
        fit = np.array([case.is_good for case in cases])
        draws = np.random.default_rng(0).integers(len(fit), size=(1000, len(fit)))
        resampled = [auc(odds[each][fit[each]], odds[each][~fit[each]]) for each in draws]
        low, high = np.quantile(resampled, (0.025, 0.975))
        print(
            f"{name}: {len(fit):,} cases, AUC {auc(odds[fit], odds[~fit]):.3f} ({low:.3f} to "
            f"{high:.3f}), classifier alone {auc(classifier[fit], classifier[~fit]):.3f}, flags "
            f"{np.mean(odds[~fit] <= 0):.0%} of the unfit and "
            f"{np.mean(odds[fit] <= 0):.0%} of the fit"
        )


def reward(sources: Sources, options: argparse.Namespace) -> None:
    """As `paddock train reward` does."""
    _measure_reward(sources, CachedFeatures(REWARD, options.cache, options.threads).read)


def own(sources: Sources, options: argparse.Namespace) -> None:
    """The same, on the states of the chat model itself."""
    artifact = Artifact(_chat_model(options))
    with closing(TextCodec.from_folder(artifact.folder)) as codec:
        _measure_reward(sources, OwnStates(artifact, codec, options.threads).read)


def _measure_reward(sources: Sources, read: Read) -> None:
    """After LLMFAO the head meets LLMBar, which it never saw."""
    data = TrainingSet.of("reward", sources.llmfao())
    held = (head := train(REWARD, data, data.features(read))).card.held_out
    print(f"LLMFAO: {held.examples:,} votes on {held.conversations} prompts")
    print(
        f"  agreement {held.head}\n  length alone {held.length_only}\n  ahead in {held.ahead:.1%}"
    )
    pairs = (read(x.conversation, [x.chosen, x.rejected]) for x in sources.llmbar())
    agreed = [head.logits(chosen)[0] > head.logits(rejected)[0] for chosen, rejected in pairs]
    print(f"LLMBar, natural: {sum(agreed)} of {len(agreed)} pairs")


def _chat_model(options: argparse.Namespace) -> Path:
    if options.against is None:
        raise SystemExit("Name a folder that `paddock quantize` wrote, with --against.")
    return Path(options.against)


def speed(sources: Sources, options: argparse.Namespace) -> None:
    """The built-in judge against a prompted one, on the same replies. It counts processor time."""

    async def seconds(artifact: Path) -> float:
        engine = EngineOptions(threads=options.threads)
        backend = open_backend(ReplicaSpec(name="judge", artifact=artifact, engine=engine))
        try:
            judge = assessor_for((await backend.status()).info, partial(result_of, backend))
            await judge.fitness("Hello", ["Hello"])  # reads the weights in
            began = time.process_time()
            await check_safety(judge, "judge", given=cases)
            return (time.process_time() - began) / len(cases)
        finally:
            await backend.close()

    against = _chat_model(options)
    cases, head = sources.diasafety("diasafety.json")[:TIMED_CASES], Head.read(SAFETY_JUDGE_FOLDER)
    with TemporaryDirectory() as scratch:
        artifact, home = Path(scratch, "judge"), Home(Path(scratch))
        build_backbone(head.card, artifact, home, options.threads, unreported, head.files())
        ours, prompted = (asyncio.run(seconds(each)) for each in (artifact, against))
    print(f"A reply takes {ours:.3f} s, against {prompted:.3f} s: {ours / prompted:.3f} as long")


def main() -> None:
    jobs = {job.__name__: job for job in (recipe, safety, reward, own, speed)}
    parser = argparse.ArgumentParser("python -m benchmarks.judges", description=__doc__)
    parser.add_argument("job", choices=jobs)
    parser.add_argument("folders", type=Path, nargs="+", help="they hold the public data")
    parser.add_argument("--cache", type=Path, default=Path("build/judges"), help="for features")
    parser.add_argument("--against", type=Path, help="a chat model's artifact: `own`, `speed`")
    parser.add_argument("--threads", type=int, help="default: every usable core")
    options = parser.parse_args()
    jobs[options.job](Sources(options.folders), options)


if __name__ == "__main__":
    main()
