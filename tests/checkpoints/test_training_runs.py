"""Folders as a Trainer leaves them."""

import shutil

import pytest

from paddock.checkpoints.convert import as_safetensors
from paddock.checkpoints.download import fetch
from paddock.errors import CheckpointError
from paddock.settings import Settings
from paddock.spec.keys import OPERATOR
from paddock.spec.model_folders import TOOL_TEMPLATE_FILE, files_to_serve
from paddock.spec.submission import Submission
from paddock.submissions.reuse import fingerprint
from tests.support.backends import save_as_pickles

TOKENIZER = ("tokenizer.json", "tokenizer_config.json", "chat_template.jinja")


def ignore(progress):
    pass


READERS = [files_to_serve, lambda folder: fetch(str(folder), progress=ignore)]


@pytest.fixture
def checkpoint(tmp_path, tiny_checkpoint):
    folder = shutil.copytree(tiny_checkpoint, tmp_path / "sft" / "checkpoint-1000")
    (folder.parent / "checkpoint-500").mkdir()
    (folder / "optimizer.pt").write_bytes(b"state")
    for name in TOKENIZER:
        (folder / name).rename(folder.parent / name)
    return folder


def contents(paths):
    return {name: path.read_bytes() for name, path in paths.items()}


def test_a_checkpoint_with_no_tokenizer_takes_its_runs(checkpoint, tiny_checkpoint, tmp_path):
    whole = contents(files_to_serve(tiny_checkpoint))
    assert contents(files_to_serve(checkpoint)) == whole
    source = fetch(str(checkpoint), progress=ignore)
    assert source.revision == fetch(str(tiny_checkpoint), progress=ignore).revision
    with as_safetensors(source, tmp_path / "out", ignore) as plain:
        assert contents(files_to_serve(plain.folder)) == whole


def test_a_checkpoints_own_tokenizer_wins(checkpoint):
    shutil.copy(checkpoint.parent / "tokenizer.json", checkpoint)
    assert {path.parent for path in files_to_serve(checkpoint).values()} == {checkpoint}


@pytest.mark.parametrize("read", READERS)
def test_a_runs_folder_is_refused_with_its_newest_checkpoint(checkpoint, read):
    with pytest.raises(CheckpointError, match=r"Name one, such as .*sft/checkpoint-1000"):
        read(checkpoint.parent)


@pytest.mark.parametrize("read", READERS)
def test_a_run_with_no_tokenizer_is_told_where_to_put_one(checkpoint, read):
    (checkpoint.parent / "tokenizer.json").unlink()
    with pytest.raises(CheckpointError, match=r"save_pretrained\('.*/sft'\)"):
        read(checkpoint)


@pytest.mark.parametrize("other", ["adapter_model.safetensors", "value_head.safetensors"])
def test_pickled_weights_are_sent_unless_the_same_are_there_as_safetensors(
    tiny_checkpoint, tmp_path, other
):
    folder = save_as_pickles(shutil.copytree(tiny_checkpoint, tmp_path / "model"), shards=2)
    pickles = {path.name for path in folder.glob("pytorch_model*")}
    for name in (other, "pytorch_model_fsdp.bin"):
        (folder / name).touch()
    assert {name for name in files_to_serve(folder) if "pytorch" in name} == pickles
    shutil.copy(tiny_checkpoint / "model.safetensors", folder)
    assert not [name for name in files_to_serve(folder) if "pytorch" in name]


@pytest.mark.parametrize(
    "name",
    ["model.safetensors", "1_Pooling/config.json", TOOL_TEMPLATE_FILE],
)
def test_a_folder_in_which_a_file_changed_is_no_longer_the_same_submission(tmp_path, name):
    (tmp_path / "modules.json").touch()
    (path := tmp_path / name).parent.mkdir(exist_ok=True)
    settings, submission, marks = Settings(), Submission(model_repo=str(tmp_path)), set()
    for text in ("first", "the second"):
        path.write_text(text)
        marks.add(fingerprint(settings, submission, None, OPERATOR))
    assert len(marks) == 2
