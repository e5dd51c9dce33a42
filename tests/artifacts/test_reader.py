import json
import mmap

import numpy as np
import pytest

from paddock.artifacts.manifest import MANIFEST_FILE, WEIGHTS_FILE, encode_manifest
from paddock.artifacts.reader import Artifact
from paddock.errors import ArtifactError
from tests.support.artifacts import INFO, TENSORS, write_artifact


def replace_in(path, old, new):
    data = path.read_bytes()
    assert old in data
    path.write_bytes(data.replace(old, new, 1))


def test_what_was_written_comes_back_aligned_and_read_only(artifact):
    opened = Artifact(artifact)
    opened.verify()
    assert (opened.info, opened.config) == (INFO, {"hidden_size": 500})
    for name, written in TENSORS.items():
        tensor = opened.tensors[name]
        assert (tensor.encoding, tensor.shape) == (written.encoding, written.shape)
        assert tensor.options == written.options
        for role, expected in written.arrays.items():
            array = tensor.arrays[role]
            np.testing.assert_array_equal(array, expected, strict=True)
            assert array.ctypes.data % 64 == 0
            assert not array.flags.writeable
    assert opened.tensors["up"].arrays["codes"].ctypes.data % mmap.PAGESIZE == 0


def test_views_outlive_the_artifact_and_its_files(artifact):
    codes = Artifact(artifact).tensors["up"].arrays["codes"]
    write_artifact(artifact, "second")
    np.testing.assert_array_equal(codes, TENSORS["up"].arrays["codes"])


@pytest.mark.parametrize("name", [WEIGHTS_FILE, "config.json"])
def test_sizes_are_checked_on_opening_and_contents_by_verify(artifact, name):
    path = artifact / name
    data = path.read_bytes()
    path.write_bytes(data[:-1] + bytes([data[-1] ^ 1]))
    opened = Artifact(artifact)
    with pytest.raises(ArtifactError, match=f"{name} does not match its checksum"):
        opened.verify()
    path.write_bytes(data[:-1])
    with pytest.raises(ArtifactError, match=f"{name} has .* bytes"):
        Artifact(artifact)
    path.unlink()
    with pytest.raises(ArtifactError, match=f"{name} is missing"):
        Artifact(artifact)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        (b'"format_version": 1', b'"format_version": 2', "version 2.*Upgrade Paddock"),
        (b'"format_version": 1', b'"format_version": "1"', "no format version"),
        (b'"rotation": 4', b'"rotation": 8', "does not match its checksum"),
        (b"{", b"", "not a JSON object"),
    ],
)
def test_an_altered_manifest_is_refused(artifact, old, new, message):
    replace_in(artifact / MANIFEST_FILE, old, new)
    with pytest.raises(ArtifactError, match=message):
        Artifact(artifact)


@pytest.mark.parametrize(
    "forge",
    [
        lambda _, array: array.update(offset=array["offset"] + 64),
        lambda _, array: array.update(offset=-64),
        lambda _, array: array.update(offset=1),
        lambda _, array: array.update(shape=[2**32, 2**32]),
        lambda _, array: array.update(shape=[-600, -500]),
        lambda _, array: array.update(dtype="float32"),
        lambda _, array: array.update(dtype="object", shape=[1]),
        lambda files, _: files[WEIGHTS_FILE].update(size=2**40),
        lambda files, _: files.pop(WEIGHTS_FILE),
        lambda files, _: files.update({"../artifact/config.json": files["config.json"]}),
    ],
)
def test_a_manifest_with_a_good_checksum_still_cannot_reach_outside(artifact, forge):
    path = artifact / MANIFEST_FILE
    contents = json.loads(path.read_bytes())["contents"]
    forge(contents["files"], contents["tensors"]["up"]["arrays"]["codes"])
    path.write_bytes(encode_manifest(contents))
    with pytest.raises(ArtifactError, match="damaged") as caught:
        Artifact(artifact)
    assert "checksum" not in caught.value.message.removeprefix(f"The artifact in {artifact}")


def test_another_folder_is_not_an_artifact(tmp_path):
    with pytest.raises(ArtifactError, match=r"not an artifact.*paddock quantize"):
        Artifact(tmp_path)
