"""The download, quantize and upload stages' work, in this process, with the real quantizer."""

import dataclasses
import hashlib
import json
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from huggingface_hub import constants

from paddock.artifacts.home import Home
from paddock.artifacts.manifest import WEIGHTS_FILE
from paddock.artifacts.reader import Artifact
from paddock.artifacts.store import open_store
from paddock.errors import ArtifactError, CheckpointError, DownloadError, FidelityError
from paddock.quantize.job import build_into_store
from paddock.quantize.orders import PrepareOrder
from paddock.quantize.rounding import PROFILES
from paddock.spec.model_folders import files_to_serve
from paddock.spec.progress import StageBegun
from paddock.spec.quantization import BuildOptions, Variant
from tests.support.hub import MODEL, StandInHub

pytestmark = pytest.mark.slow


@pytest.fixture
def store(tmp_path):
    return tmp_path / "store"


@pytest.fixture
def prepare(tmp_path, store):
    def prepare(model, progress=lambda _: None, upload=None, may_use_login=True, **options):
        order = PrepareOrder(
            model=str(model),
            upload=upload,
            may_use_login=may_use_login,
            options=BuildOptions(threads=1, **options),
            store=str(store),
            node_folder=tmp_path / "node",
        )
        return build_into_store(order, progress)

    return prepare


def test_what_a_comparison_made_is_reused_and_each_can_delete_its_own(
    prepare, tiny_checkpoint, tmp_path, store, monkeypatch
):
    compared = Home(Home(tmp_path / "node").comparisons)
    place = {"store": str(compared.artifacts), "node_folder": compared.folder}
    made = build_into_store(PrepareOrder(model=str(tiny_checkpoint), **place), lambda _: None)
    monkeypatch.delattr("paddock.quantize.job.build")
    own, theirs = open_store(store, tmp_path), open_store(compared.artifacts, tmp_path)
    with Home(tmp_path).gathered(files_to_serve(tiny_checkpoint)) as sent:
        own.put("upload-1", sent)
    assert prepare("name", upload="upload-1").artifact == made.artifact
    own.delete(made.artifact)
    assert prepare(tiny_checkpoint).reused
    assert (own.fetch(made.artifact) / WEIGHTS_FILE).samefile(
        theirs.fetch(made.artifact) / WEIGHTS_FILE
    )
    shutil.rmtree(compared.folder)
    Artifact(own.fetch(made.artifact)).verify()


def test_an_artifact_is_reused_until_what_made_it_changes(
    prepare, tiny_checkpoint, tmp_path, monkeypatch
):
    folder, reports = shutil.copytree(tiny_checkpoint, tmp_path / "model"), []
    first = prepare(folder, reports.append)
    stages = [each for each in reports if isinstance(each, StageBegun)]
    assert stages[0].memory_bytes > 2**27
    assert [(each.stage, each.key) for each in stages] == [
        ("quantize", first.artifact),
        ("upload", first.artifact),
    ]
    assert prepare(tiny_checkpoint) == first.model_copy(update={"reused": True})

    made = [first, prepare(folder, quantization="bf16")]
    with (folder / "config.json").open("a") as config:
        config.write("\n")
    made.append(prepare(folder))
    monkeypatch.setattr(Variant, "name", "native-q8-v1000")
    made.append(prepare(folder))
    assert len({each.artifact for each in made if not each.reused}) == 4


def test_new_weights_are_hashed_only_as_they_are_written(
    prepare, store, tiny_checkpoint, monkeypatch
):
    hashed, file_digest = [], hashlib.file_digest

    def noting(file, algorithm):
        hashed.append(Path(file.name).name)
        return file_digest(file, algorithm)

    monkeypatch.setattr(hashlib, "file_digest", noting)
    key = prepare(tiny_checkpoint).artifact
    assert WEIGHTS_FILE not in hashed
    open_store(store, store).fetch(key)
    assert hashed.count(WEIGHTS_FILE) == 1


def test_a_damaged_artifact_is_rebuilt(prepare, store, tiny_checkpoint):
    weights = store / prepare(tiny_checkpoint).artifact / WEIGHTS_FILE
    good = weights.read_bytes()
    weights.write_bytes(bytes([good[0] ^ 1]) + good[1:])
    assert not prepare(tiny_checkpoint).reused
    assert weights.read_bytes() == good


def test_two_at_once_quantize_once(prepare, store, tiny_checkpoint):
    with ThreadPoolExecutor() as pool:
        results = list(pool.map(prepare, [tiny_checkpoint] * 2))
    assert sorted(each.reused for each in results) == [False, True]
    Artifact(store / results[0].artifact).verify()


def test_a_stricter_limit_applies_to_a_kept_artifact(prepare, tiny_checkpoint):
    mean_kl = prepare(tiny_checkpoint).fidelity.mean_kl
    with pytest.raises(FidelityError, match="--max-kl"):
        prepare(tiny_checkpoint, max_kl=mean_kl / 2)


def test_an_artifacts_folder_is_stored_as_it_is(prepare, store, tiny_artifact, tmp_path):
    copy = shutil.copytree(tiny_artifact, tmp_path / "copy")
    (copy / "unlisted.jinja").write_text("not in the manifest")
    stored = store / prepare(copy).artifact
    assert not (stored / "unlisted.jinja").exists()
    assert (stored / WEIGHTS_FILE).read_bytes() == (tiny_artifact / WEIGHTS_FILE).read_bytes()
    (copy / WEIGHTS_FILE).write_bytes(bytes((copy / WEIGHTS_FILE).stat().st_size))
    with pytest.raises(ArtifactError, match="damaged"):
        prepare(copy)


def test_an_artifacts_folder_is_held_to_the_default_limit(prepare, tiny_artifact, monkeypatch):
    monkeypatch.setitem(PROFILES, "q8", dataclasses.replace(PROFILES["q8"], max_kl=0))
    with pytest.raises(FidelityError, match="--max-kl"):
        prepare(tiny_artifact)
    assert prepare(tiny_artifact, max_kl=1).reused


def test_an_uploaded_adapter_cannot_name_a_folder_of_the_servers(
    prepare, store, tiny_checkpoint, tmp_path
):
    (adapter := tmp_path / "adapter").mkdir()
    config = {"peft_type": "LORA", "base_model_name_or_path": str(tiny_checkpoint)}
    (adapter / "adapter_config.json").write_text(json.dumps(config))
    shutil.copy(tiny_checkpoint / "model.safetensors", adapter / "adapter_model.safetensors")
    open_store(store, tmp_path).put("upload", adapter)
    with pytest.raises(CheckpointError, match="names a folder as its base"):
        prepare("adapter", upload="upload")


def test_offline_a_cached_model_is_used_and_another_is_not_waited_for(
    prepare, tiny_checkpoint, tmp_path, monkeypatch
):
    repo, commit = tmp_path / "hub" / "models--org--tiny", "ab12" * 10
    shutil.copytree(tiny_checkpoint, repo / "snapshots" / commit)
    (repo / "refs").mkdir()
    (repo / "refs" / "main").write_text(commit)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(repo.parent))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert prepare("org/tiny").revision == commit
    with pytest.raises(DownloadError, match="HF_HUB_OFFLINE"):
        prepare("org/other")


def test_the_servers_hub_login_is_for_admins_alone(prepare, tiny_checkpoint, tmp_path, monkeypatch):
    hub = StandInHub()
    commit = hub.publish({path.name: path.read_bytes() for path in tiny_checkpoint.iterdir()})
    hub.gate_token = "hf_operator"
    monkeypatch.setenv("HF_TOKEN", hub.gate_token)
    try:
        hub.stand_in(monkeypatch, tmp_path / "hub")
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", False)
        with pytest.raises(DownloadError, match=r"gated.*--hf-token-file"):
            prepare(MODEL, may_use_login=False)
        assert prepare(MODEL).revision == commit
        assert "model.safetensors" in Home(tmp_path / "node").downloaded(commit)
        # It is in the cache now, and in the store.
        with pytest.raises(DownloadError, match="gated"):
            prepare(MODEL, may_use_login=False)
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
        with pytest.raises(DownloadError, match="HF_HUB_OFFLINE"):
            prepare(MODEL, may_use_login=False)
    finally:
        hub.stop()
