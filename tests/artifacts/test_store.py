"""What both stores promise, and how S3 fails."""

import errno
import json
import os
import shutil
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime, timedelta

import pytest
from botocore.retries.standard import ExponentialBackoff

from paddock.artifacts.bucket import PART_ATTEMPTS, Bucket
from paddock.artifacts.index import INDEX_FILE, Index
from paddock.artifacts.store import open_store
from paddock.environment import forget_secrets
from paddock.errors import (
    ArtifactError,
    ConfigurationError,
    DamagedObjectError,
    StoreUnavailableError,
)
from tests.support.s3_gateway import S3Gateway

FILES = {"config.json": b"{}", "empty": b"", "shards/é #1%.bin": os.urandom(17 << 20)}
slow = pytest.mark.slow


def contents(folder):
    paths = (path for path in folder.rglob("*") if path.is_file() and path.name != INDEX_FILE)
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in paths}


@pytest.fixture
def folder(tmp_path):
    for name, data in FILES.items():
        (tmp_path / "source" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "source" / name).write_bytes(data)
    return tmp_path / "source"


@pytest.fixture
def s3(request, tmp_path):
    return open_store(request.getfixturevalue("s3_url"), tmp_path / "cache")


@pytest.fixture(params=["folder", pytest.param("s3", marks=slow)])
def store(request, tmp_path):
    if request.param == "s3":
        return request.getfixturevalue("s3")
    return open_store(tmp_path / "store", tmp_path / "cache")


def objects(store):
    return list(Bucket(store.url).list())


def interrupt_midway(progress):
    if progress.done:
        raise KeyboardInterrupt


def test_a_folder_goes_in_comes_back_and_is_deleted(store, folder):
    assert (store.has("a.q8"), store.keys()) == (False, [])
    seen = []
    store.put("a.q8", folder, seen.append)
    store.put("a.q8-2", folder, move=True)
    assert not folder.exists()
    assert seen[-1].done == seen[-1].total == sum(map(len, FILES.values()))
    assert (store.has("a.q8"), store.keys()) == (True, ["a.q8", "a.q8-2"])
    fetched = store.fetch("a.q8")
    assert contents(fetched) == FILES

    store.delete("a.q8")
    store.delete("a.q8")
    assert (store.keys(), fetched.exists()) == (["a.q8-2"], False)
    with pytest.raises(DamagedObjectError, match="not in the store"):
        store.fetch("a.q8")


def test_known_checksums_are_not_taken_again_and_a_fetch_holds_files_to_them(store, folder):
    known = {"config.json": Index.of(folder).files["config.json"]}
    store.put("whole", folder, known=known)
    assert contents(store.fetch("whole")) == FILES
    (folder / "config.json").write_text("[]")
    store.put("changed", folder, known=known)
    with pytest.raises(DamagedObjectError, match=r"config\.json does not match"):
        store.fetch("changed")


def test_an_interrupted_put_keeps_the_old_and_a_whole_one_replaces_it(store, folder):
    store.put("key", folder)
    store.fetch("key")
    (folder / "config.json").write_text("[]")
    with pytest.raises(KeyboardInterrupt):
        store.put("key", folder, interrupt_midway)
    store.clear_partial(older_than_seconds=0)
    assert contents(store.fetch("key")) == FILES
    store.put("key", folder)
    assert contents(store.fetch("key"))["config.json"] == b"[]"


@pytest.mark.parametrize("key", ["", "..", "a/b", ".hidden", "a\n", "x" * 201])
def test_a_key_is_one_plain_name(tmp_path, key):
    with pytest.raises(ArtifactError, match="cannot name a stored folder"):
        open_store(tmp_path, tmp_path).delete(key)


@pytest.mark.parametrize(
    "url",
    ["gs://b", "s3://", "s3://me:hunter2@bucket", "s3://bucket?key=hunter2", "s3://bucket/../x"],
)
def test_a_bad_url_is_refused_without_repeating_it(tmp_path, url):
    with pytest.raises(ConfigurationError, match="s3://BUCKET/PREFIX") as caught:
        open_store(url, tmp_path)
    assert "hunter2" not in caught.value.message


def test_a_folder_store_makes_no_copy_and_notices_damage(tmp_path, folder):
    store = open_store((tmp_path / "my store").as_uri(), tmp_path / "cache")
    inode = (folder / "config.json").stat().st_ino
    store.put("key", folder, move=True)
    config = store.fetch("key") / "config.json"
    assert (config, config.stat().st_ino) == (tmp_path / "my store/key/config.json", inode)
    config.write_text("[]")
    with pytest.raises(DamagedObjectError, match=r"config\.json does not match its checksum"):
        store.fetch("key")


def test_a_full_disk_is_named_and_leaves_nothing(tmp_path, folder, monkeypatch):
    def fill(source, target):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(shutil, "copyfile", fill)
    with pytest.raises(ConfigurationError, match="the disk is full"):
        open_store(tmp_path / "store", tmp_path).put("key", folder)
    assert list((tmp_path / "store").iterdir()) == []


@slow
def test_a_damaged_cache_is_fetched_again_and_a_damaged_object_is_named(s3, folder, tmp_path):
    s3.put("key", folder)
    (s3.fetch("key") / "config.json").write_text("[]")
    assert contents(s3.fetch("key")) == FILES

    (config,) = (path for path in objects(s3) if path.endswith("config.json"))
    Bucket(s3.url).write(config, b"[]")
    other_node = open_store(s3.url, tmp_path / "other")
    with pytest.raises(DamagedObjectError, match=r"config\.json does not match its checksum"):
        other_node.fetch("key")
    assert not (tmp_path / "other/key").exists()
    s3.put("key", folder)
    assert contents(other_node.fetch("key")) == FILES


@slow
def test_a_cached_folder_does_not_wait_for_anothers_download(s3, folder):
    s3.put("cached", folder)
    s3.put("coming", folder)
    expected, found = s3.fetch("cached"), []
    with ThreadPoolExecutor(1) as other_replica:

        def meanwhile(_):
            if not found:
                found.append(other_replica.submit(s3.fetch, "cached").result(20))

        s3.fetch("coming", meanwhile)
    assert found == [expected]


@slow
def test_clearing_spares_young_uploads_and_other_peoples_objects(s3, folder):
    with pytest.raises(KeyboardInterrupt):
        s3.put("key", folder, interrupt_midway)
    Bucket(s3.url).write("key/notes/mine.txt", b"mine")
    Bucket(s3.url).write("key/paddock-0123456789abcdef/config.json", b"{}")
    written = objects(s3)
    s3.clear_partial()
    assert objects(s3) == written
    assert len(written) >= 2
    time.sleep(1)  # S3's times are whole seconds
    s3.clear_partial(older_than_seconds=0)
    assert objects(s3) == ["key/notes/mine.txt"]


@slow
def test_wrong_credentials_are_not_worth_a_retry(s3, folder, monkeypatch):
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "wrong")
    for call in (s3.prepare, s3.keys, lambda: s3.fetch("key")):
        with pytest.raises(ConfigurationError, match="refused access"):
            call()


@pytest.fixture
def aws(s3, s3_server, monkeypatch):
    """A gateway to a bucket that exists."""
    monkeypatch.setattr(ExponentialBackoff, "delay_amount", lambda *_: 0)
    s3.prepare()
    gateway = S3Gateway(s3_server.endpoint)
    yield gateway
    gateway.stop()


@pytest.fixture
def on_aws(s3, s3_server, aws, tmp_path):
    return open_store(s3.url.replace(s3_server.endpoint, aws.endpoint), tmp_path / "cache")


@slow
def test_a_bucket_is_found_in_its_own_region(aws, on_aws, folder):
    aws.region = "eu-west-1"
    on_aws.put("key", folder)
    assert contents(on_aws.fetch("key")) == FILES


@slow
def test_a_policy_for_the_prefix_alone_is_enough(aws, on_aws, folder):
    aws.only_prefix = "artifacts/"
    assert not on_aws.has("key")
    on_aws.put("key", folder)
    on_aws.claim("key", "me")
    on_aws.clear_partial()
    assert (on_aws.keys(), on_aws.claims()) == (["key"], {"key": {"me"}})
    assert contents(on_aws.fetch("key")) == FILES

    Bucket(on_aws.url).delete(path for path in objects(on_aws) if path.endswith("config.json"))
    with pytest.raises(DamagedObjectError, match=r"config\.json is missing"):
        open_store(on_aws.url, folder.parent / "other").fetch("key")
    on_aws.delete("key")

    aws.only_prefix = "theirs/"
    for call in (on_aws.prepare, lambda: on_aws.has("key")):
        with pytest.raises(ConfigurationError, match="refused access"):
            call()


@slow
def test_a_replica_whose_base_was_cached_gets_an_adapter_after_it_drops_its_secrets(
    aws, s3, on_aws, folder, monkeypatch
):
    s3.put("base", folder)
    s3.put("adapter", folder)
    s3.fetch("base")
    on_aws.fetch("base")
    monkeypatch.setattr(os, "environ", dict(os.environ))
    forget_secrets(but="")
    aws.only_prefix = "artifacts/"
    assert not on_aws.has("absent")  # which S3 answers with a denial
    assert contents(on_aws.fetch("adapter")) == FILES


@slow
def test_a_part_that_fails_is_moved_again_alone(aws, on_aws, folder):
    aws.timeouts = aws.cuts = 6
    on_aws.put("key", folder)
    assert sorted(aws.parts) == ["1", *["2"] * 7, "3"]
    aws.parts.clear()
    assert contents(on_aws.fetch("key")) == FILES
    assert [aws.parts.count(part) for part in sorted(set(aws.parts)) if "=0-" not in part] == [1, 7]

    aws.timeouts = PART_ATTEMPTS
    with pytest.raises(StoreUnavailableError, match=r"RequestTimeout.*Trying again may help"):
        on_aws.put("key", folder)


@slow
@pytest.mark.verify
def test_a_link_may_stall_for_longer_than_it_takes_to_connect(aws, on_aws, folder):
    aws.stall_seconds = 12
    on_aws.put("key", folder)
    assert sorted(aws.parts) == ["1", "2", "3"]


@pytest.fixture
def aws_home(s3_server, tmp_path, monkeypatch):
    """An empty ~/.aws, and no variable that says where S3 is or how to get in."""
    for name in [name for name in os.environ if name.startswith("AWS_")]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    monkeypatch.setenv("HOME", str(tmp_path))
    (tmp_path / ".aws").mkdir()
    return tmp_path / ".aws"


def write_profile(home, **options):
    lines = (f"{name} = {value}" for name, value in options.items())
    (home / "config").write_text("\n".join(["[profile models]", *lines]))


@slow
@pytest.mark.parametrize("endpoint_in", ["the profile", "AWS_ENDPOINT_URL_S3"])
def test_a_profile_reaches_every_call(aws_home, s3_server, folder, monkeypatch, endpoint_in):
    key, secret, _ = s3_server.variables.values()
    options = {"aws_access_key_id": key, "aws_secret_access_key": secret}
    if endpoint_in == "the profile":
        options["endpoint_url"] = s3_server.endpoint
    else:
        monkeypatch.setenv(endpoint_in, s3_server.endpoint)
    write_profile(aws_home, **options)
    monkeypatch.setenv("AWS_PROFILE", "models")
    url = s3_server.new_url().partition("?")[0]
    endpoints = {client.meta.endpoint_url for client in Bucket(url)._connect().values()}
    assert endpoints == {s3_server.endpoint}  # before any request
    store = open_store(url, aws_home / "cache")
    store.put("key", folder)
    store.clear_partial()
    assert (store.keys(), contents(store.fetch("key"))) == (["key"], FILES)


@slow
def test_credentials_that_expire_are_renewed(aws_home, s3_server, monkeypatch):
    key, secret, _ = s3_server.variables.values()

    def issue(secret):
        soon = (datetime.now(UTC) + timedelta(minutes=5)).isoformat()
        issued = {"Version": 1, "AccessKeyId": key, "SecretAccessKey": secret, "Expiration": soon}
        (aws_home / "issued").write_text(json.dumps(issued))

    write_profile(aws_home, credential_process=f"cat {aws_home / 'issued'}")
    monkeypatch.setenv("AWS_PROFILE", "models")
    store = open_store(s3_server.new_url(), aws_home / "cache")
    issue(secret)
    store.prepare()
    issue("no longer good")
    with pytest.raises(ConfigurationError, match="refused access"):
        store.keys()
    issue(secret)
    assert store.keys() == []


@slow
def test_missing_credentials_are_named_and_found_once_they_are_there(aws_home, s3_server):
    store = open_store(s3_server.new_url(), aws_home / "cache")
    with pytest.raises(ConfigurationError, match=r"locate credentials.*AWS_PROFILE"):
        store.keys()
    key, secret, _ = s3_server.variables.values()
    lines = f"[default]\naws_access_key_id = {key}\naws_secret_access_key = {secret}\n"
    (aws_home / "credentials").write_text(lines)
    assert store.keys() == []


@slow
@pytest.mark.verify
def test_an_outage_is_worth_a_retry_and_spares_a_node_with_a_copy(s3, folder, tmp_path, request):
    s3.put("key", folder)
    s3.fetch("key")
    other_node = open_store(s3.url, tmp_path / "other")
    with request.getfixturevalue("s3_server").outage():
        assert contents(s3.fetch("key")) == FILES
        for call in (lambda: other_node.fetch("key"), lambda: s3.put("new", folder)):
            with pytest.raises(StoreUnavailableError, match="Trying again may help"):
                call()
    assert contents(other_node.fetch("key")) == FILES
