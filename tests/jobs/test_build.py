"""The prepare stage's work, called in this process with the real quantizer."""

import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest
from huggingface_hub import constants

from paddock.artifacts.manifest import WEIGHTS_FILE
from paddock.artifacts.reader import Artifact
from paddock.errors import ArtifactError, DownloadError, FidelityError
from paddock.jobs import build
from paddock.jobs.prepare import PrepareOrder, Recipe

pytestmark = pytest.mark.slow

REPO, COMMIT = "org/tiny", "ab12" * 10


@pytest.fixture
def prepare(tmp_path):
    def prepare(model, progress=lambda _: None, **fields):
        recipe = Recipe(model=str(model), threads=1, **fields)
        return build.build_in_home(PrepareOrder(recipe=recipe, folder=tmp_path / "home"), progress)

    return prepare


@pytest.fixture
def hub_cache(tmp_path, tiny_checkpoint, monkeypatch):
    """One downloaded model, and no network."""
    repo = tmp_path / "hub" / "models--org--tiny"
    shutil.copytree(tiny_checkpoint, repo / "snapshots" / COMMIT)
    (repo / "refs").mkdir()
    (repo / "refs" / "main").write_text(COMMIT)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(repo.parent))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    return repo


def test_an_artifact_is_reused_until_what_made_it_changes(
    prepare, tiny_checkpoint, tmp_path, monkeypatch
):
    folder = shutil.copytree(tiny_checkpoint, tmp_path / "model")
    first = prepare(folder)
    monkeypatch.chdir(tmp_path)
    assert not first.reused
    assert prepare("./model/") == first.model_copy(update={"reused": True})

    made = [first, prepare(folder, quantization="bf16")]
    with (folder / "config.json").open("a") as config:
        config.write("\n")
    made.append(prepare(folder))
    monkeypatch.setattr(build, "QUANTIZER_VERSION", 10**6)
    made.append(prepare(folder))
    assert len({each.artifact for each in made if not each.reused}) == 4


def test_a_damaged_artifact_is_rebuilt(prepare, tiny_checkpoint):
    weights = prepare(tiny_checkpoint).artifact / WEIGHTS_FILE
    good = weights.read_bytes()
    weights.write_bytes(bytes([good[0] ^ 1]) + good[1:])
    assert not prepare(tiny_checkpoint).reused
    assert weights.read_bytes() == good


def test_two_at_once_quantize_once(prepare, tiny_checkpoint):
    with ThreadPoolExecutor() as pool:
        results = list(pool.map(prepare, [tiny_checkpoint] * 2))
    assert sorted(each.reused for each in results) == [False, True]
    Artifact(results[0].artifact).verify()


def test_a_stricter_limit_applies_to_a_kept_artifact(prepare, tiny_checkpoint):
    mean_kl = prepare(tiny_checkpoint).fidelity.mean_kl
    with pytest.raises(FidelityError, match="--max-kl"):
        prepare(tiny_checkpoint, max_kl=mean_kl / 2)


def test_an_artifacts_folder_is_served_in_place(prepare, tiny_artifact, tmp_path):
    assert prepare(tiny_artifact).artifact == tiny_artifact.resolve()
    copy = shutil.copytree(tiny_artifact, tmp_path / "copy")
    (copy / WEIGHTS_FILE).write_bytes(bytes((copy / WEIGHTS_FILE).stat().st_size))
    with pytest.raises(ArtifactError, match="damaged"):
        prepare(copy)


def test_a_cached_model_never_asks_the_hub_even_once_its_download_is_deleted(
    prepare, hub_cache, monkeypatch
):
    monkeypatch.setattr(build, "fetch", lambda *_, **__: pytest.fail("asked the Hub"))
    first = prepare(REPO)
    assert first.revision == COMMIT
    shutil.rmtree(hub_cache)
    assert prepare(REPO) == first.model_copy(update={"reused": True})


def test_an_artifact_stands_only_for_the_revision_that_it_came_from(prepare, hub_cache):
    (hub_cache / "refs" / "main").rename(hub_cache / "refs" / "old")
    first = prepare(REPO, revision="old")
    shutil.rmtree(hub_cache)
    assert prepare(REPO, revision="old").artifact == first.artifact
    with pytest.raises(DownloadError):
        prepare(REPO)
