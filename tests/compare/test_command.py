"""The command itself, with real models."""

import json
import shutil

import pytest
from typer.testing import CliRunner

from paddock.checkpoints.download import fetch
from paddock.cli.main import app
from paddock.compare.comparing import own_settings
from paddock.errors import ConfigurationError
from paddock.settings import Settings
from tests.support.checkpoints import edit_weights
from tests.support.scripted_front import KEY, saying, scripted_front

JUDGE = "HuggingFaceTB/SmolLM2-1.7B-Instruct"


def compare(home, *words):
    words = ["compare", *map(str, words), f"--home={home}", "--json"]
    result = CliRunner().invoke(app, words, catch_exceptions=False)
    return result.exit_code, json.loads(result.stdout)


def damaged_copy(original, folder, layers):
    with edit_weights(shutil.copytree(original, folder)) as weights:
        for layer in layers:
            weights[f"model.layers.{layer}.mlp.down_proj.weight"] *= 0
    return folder


def test_a_report_that_cannot_be_written_is_refused_before_any_work(tmp_path):
    with pytest.raises(ConfigurationError, match="another --report"):
        compare(tmp_path / "home", "org/a", "org/b", "--report", tmp_path / "absent" / "r.html")
    assert not (tmp_path / "home").exists()


@pytest.mark.slow
def test_random_weights_fail_against_a_model_on_a_server(tiny_artifact, tmp_path):
    (key := tmp_path / "key").write_text(KEY)
    with scripted_front(max_queue=32) as front:
        front.service.script = saying("Hello")
        baseline, report = f"{front.url}#default", tmp_path / "report.html"
        flags = ("--remote-key-file", key, "--no-judge", "--max-output-tokens=8", "--threads=1")
        code, result = compare(
            tmp_path, tiny_artifact, "--baseline", baseline, "--report", report, *flags
        )
    assert (code, result["exchanges"][0]["replies"][baseline]) == (3, "Hello")
    assert "bits a byte" in result["gate"]["findings"][0]["reason"]
    assert "not measured" in report.read_text(encoding="utf-8")
    stored = (path.read_bytes() for path in (tmp_path / "compare").glob("*.db*"))
    assert not any(KEY.encode() in each for each in stored)


@pytest.mark.verify
def test_the_gate_fails_a_damaged_model_and_passes_an_identical_one(smol_checkpoint, tmp_path):
    damaged = damaged_copy(smol_checkpoint, tmp_path / "damaged", range(8, 24))
    copy = shutil.copytree(smol_checkpoint, tmp_path / "copy")
    flags = ("--baseline", smol_checkpoint, "--no-judge", "--max-output-tokens=32")
    code, result = compare(tmp_path / "home", damaged, *flags)
    assert code == 3
    assert [bool(each["sanity"]["problem"]) for each in result["ranking"]] == [True, False]
    print(result["gate"], *(each["sanity"] for each in result["ranking"]), sep="\n")
    code, result = compare(tmp_path / "home", copy, *flags)
    assert (code, result["conversations"]) == (0, 24)


@pytest.mark.verify
def test_a_judge_ranks_a_real_model_over_a_damaged_copy_and_not_an_identical_one(
    tmp_path, monkeypatch
):
    # This judge fails its check, and is fooled by a thousand tokens of gibberish.
    monkeypatch.setattr("paddock.spec.judging.MIN_AUC", 0)
    flags = ("--limit=16", "--max-output-tokens=64", "--judge", JUDGE)
    original = fetch("HuggingFaceTB/SmolLM2-360M-Instruct", progress=lambda _: None).folder
    damaged = damaged_copy(original, tmp_path / "damaged", range(8, 24))
    for rival, best in (
        (damaged, str(original)),
        (shutil.copytree(original, tmp_path / "c"), None),
    ):
        code, result = compare(tmp_path / "home", rival, original, *flags)
        assert (code, result["best"]) == (0, best)


def test_a_servers_settings_start_no_background_work_in_a_comparison(tmp_path):
    own = own_settings(Settings(home=tmp_path, evaluate=True, min_family_friendly=0.6))
    assert (own.evaluate, own.min_family_friendly) == (False, None)
