import errno
import os
import signal
import subprocess
import sys
import threading
from pathlib import Path

import pytest

from paddock.artifacts.manifest import MANIFEST_FILE
from paddock.artifacts.reader import Artifact
from paddock.artifacts.writer import ArtifactWriter
from paddock.errors import ArtifactError
from tests.support.artifacts import INFO, TENSORS, write_artifact

KILLED_WRITER = """
import os, pathlib, signal, sys
from paddock.artifacts.writer import ArtifactWriter
with ArtifactWriter(pathlib.Path(sys.argv[1])) as writer:
    writer.add_file("config.json", b"{}")
    os.kill(os.getpid(), signal.SIGKILL)
"""


def assert_alone(artifact, revision):
    assert list(artifact.parent.iterdir()) == [artifact]
    opened = Artifact(artifact)
    opened.verify()
    assert opened.info.revision == revision


def test_nothing_appears_without_a_commit(tmp_path):
    with ArtifactWriter(tmp_path / "out") as writer:
        writer.add_tensor("up", TENSORS["up"])
        assert not (tmp_path / "out").exists()
    assert not list(tmp_path.iterdir())


def test_an_empty_folder_an_artifact_and_a_damaged_one_are_replaced(tmp_path):
    out = tmp_path / "out"
    out.mkdir()
    assert_alone(write_artifact(out), "first")
    (out / ".DS_Store").touch()
    assert_alone(write_artifact(out, "second"), "second")
    (out / MANIFEST_FILE).write_text("{")
    assert_alone(write_artifact(out, "third"), "third")


@pytest.mark.parametrize("manifest", ["intact", "damaged", "absent"])
def test_a_users_files_are_never_replaced(artifact, manifest):
    (artifact / "README.md").write_text("mine")
    if manifest == "damaged":
        (artifact / MANIFEST_FILE).write_text("{")
    elif manifest == "absent":
        (artifact / MANIFEST_FILE).unlink()
    with pytest.raises(ArtifactError, match=r"such as 'README\.md'"):
        write_artifact(artifact)
    assert (artifact / "README.md").read_text() == "mine"
    assert list(artifact.parent.iterdir()) == [artifact]


def test_files_that_arrive_during_the_writing_are_kept_too(artifact):
    with ArtifactWriter(artifact) as writer:
        (artifact / "notes.txt").touch()
        with pytest.raises(ArtifactError, match=r"notes\.txt"):
            writer.commit(INFO)


def test_a_place_that_cannot_take_an_artifact_is_refused_at_once(artifact, monkeypatch):
    monkeypatch.chdir(artifact)
    for out, message in [
        ("config.json", "is a file"),
        ("config.json/inside", "Cannot write"),
        (".", "current folder"),
    ]:
        with pytest.raises(ArtifactError, match=message), ArtifactWriter(Path(out)):
            pytest.fail("the writer opened")


def test_a_link_is_followed(artifact, tmp_path_factory):
    link = tmp_path_factory.mktemp("links") / "link"
    link.symlink_to(artifact)
    write_artifact(link, "second")
    assert_alone(artifact, "second")


@pytest.mark.parametrize(("owner", "call"), [(os, "fsync"), (Path, "mkdir"), (Path, "rename")])
def test_a_full_disk_is_named_and_keeps_the_old_artifact(artifact, monkeypatch, owner, call):
    real = getattr(owner, call)

    def fail_on_the_new_folder(subject, *arguments, **options):
        if isinstance(subject, int) or subject.name == "new":
            raise OSError(errno.ENOSPC, "full")
        return real(subject, *arguments, **options)

    monkeypatch.setattr(owner, call, fail_on_the_new_folder)
    with pytest.raises(ArtifactError, match=r"the disk is full\. Free some space"):
        write_artifact(artifact, "second")
    assert_alone(artifact, "first")


def test_what_a_killed_writer_left_is_cleared_by_the_next(artifact):
    killed = subprocess.run([sys.executable, "-c", KILLED_WRITER, artifact])
    assert killed.returncode == -signal.SIGKILL
    assert len(list(artifact.parent.iterdir())) == 2
    assert_alone(write_artifact(artifact, "second"), "second")


def test_a_live_writer_is_left_alone(artifact):
    with ArtifactWriter(artifact) as slow:
        slow.add_tensor("up", TENSORS["up"])
        write_artifact(artifact, "second")
        slow.commit(INFO.model_copy(update={"revision": "third"}))
    assert_alone(artifact, "third")


def test_a_file_goes_to_the_disk_as_it_grows_and_an_early_failure_counts(artifact, monkeypatch):
    monkeypatch.setattr("paddock.artifacts.writer.SYNC_EVERY_BYTES", 4)
    has_failed, fsync = threading.Event(), os.fsync

    def fail_once(descriptor):
        if not has_failed.is_set():
            has_failed.set()
            raise OSError(errno.ENOSPC, "full")
        fsync(descriptor)

    def pieces():
        yield b"four"
        assert has_failed.wait(60)  # the limit only turns a hang into a failure
        yield b"!"

    monkeypatch.setattr(os, "fsync", fail_once)
    with pytest.raises(ArtifactError, match="the disk is full"), ArtifactWriter(artifact) as writer:
        writer.add_file("growing", pieces())
    assert_alone(artifact, "first")
