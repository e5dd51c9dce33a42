"""The objects under a prefix of an S3 bucket, and S3's failures put into words.

botocore finds the credentials as the AWS command line does, and renews those that expire.
"""

import os
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from datetime import datetime
from pathlib import Path
from queue import SimpleQueue
from typing import Any
from urllib.parse import parse_qsl

import botocore.session
from botocore import exceptions
from botocore.config import Config
from s3transfer.exceptions import RetriesExceededError, S3DownloadFailedError
from s3transfer.manager import TransferConfig, TransferManager

from paddock.errors import ConfigurationError, StoreUnavailableError

PART_ATTEMPTS = 20  # with botocore's back-off, some minutes

_URL = re.compile(r"s3://([a-z0-9][a-z0-9.-]{1,61}[a-z0-9])((?:/[\w-][\w.-]*)*)/?(?:\?([^@]*))?")
_CONFIG = Config(
    connect_timeout=5,
    retries={"mode": "standard", "total_max_attempts": 3},
    # A store's index has the checksums, and not every S3 server takes those of AWS.
    request_checksum_calculation="when_required",
    response_checksum_validation="when_required",
)
# One part that gives up loses the whole transfer. A quick call has just shown that S3 answers.
_TRANSFER_CONFIG = _CONFIG.merge(
    Config(
        connect_timeout=120,  # urllib3 also gives each write of a request's body this long
        read_timeout=120,
        retries={"mode": "standard", "total_max_attempts": PART_ATTEMPTS},
    )
)
_OUTAGES = (exceptions.ConnectionError, exceptions.HTTPClientError, exceptions.IncompleteReadError)
_ABSENT = ("404", "NoSuchBucket", "NoSuchKey", "NoSuchUpload")
_DENIED = ("403", "AccessDenied")
_BROKEN_OFF = ("RequestTimeout", "IncompleteBody")  # the link's fault, though their status is 400

CountBytes = Callable[[int], None]


class AbsentError(StoreUnavailableError):
    """The object or the bucket is not there."""


class DeniedError(ConfigurationError):
    """The policy does not allow the call."""


class Bucket:
    """No call needs a right to more of the bucket than the prefix, but for creating it."""

    def __init__(self, url: str) -> None:
        match = _URL.fullmatch(url)
        options = dict(parse_qsl(match[3] or "", keep_blank_values=True)) if match else {}
        # With neither an option nor a variable, botocore looks in the profile.
        self._endpoint = options.pop("endpoint", None) or _variable(
            "AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL", "AWS_ENDPOINT"
        )
        self._region = options.pop("region", None) or _variable("AWS_REGION")
        if not match or options or not re.match(r"https?://[\w\[]", self._endpoint or "https://s3"):
            raise ConfigurationError(  # without the URL, which may hold a secret
                "An S3 store's URL is s3://BUCKET/PREFIX, with ?endpoint=http://HOST:PORT and "
                "&region=NAME if needed. Credentials go in AWS_ACCESS_KEY_ID and "
                "AWS_SECRET_ACCESS_KEY, or in a profile, never in the URL."
            )
        self._name, self._prefix = match[1], f"{match[2]}/".lstrip("/")
        self._clients: dict[Config, Any] = {}
        self.place = f"s3://{match[1]}{match[2]}"

    def create_if_missing(self) -> None:
        with suppress(AbsentError), self._s3() as s3:
            s3.list_objects_v2(Bucket=self._name, Prefix=self._prefix, MaxKeys=1)
            return
        with self._s3() as s3:
            region = s3.meta.region_name
            where = {"CreateBucketConfiguration": {"LocationConstraint": region}}
            try:
                s3.create_bucket(Bucket=self._name, **({} if region == "us-east-1" else where))
            except exceptions.ClientError as error:
                if _status(error) != 409:  # another server was quicker
                    raise

    def read(self, path: str) -> bytes:
        with self._reading(path), self._s3() as s3:
            return bytes(s3.get_object(Bucket=self._name, Key=self._prefix + path)["Body"].read())

    def write(self, path: str, data: bytes) -> None:
        with self._s3() as s3:
            s3.put_object(Bucket=self._name, Key=self._prefix + path, Body=data)

    def upload(self, file: Path, path: str, count: CountBytes) -> None:
        with self._transfer(count) as (manager, report):
            manager.upload(str(file), self._name, self._prefix + path, subscribers=[report])

    def download(self, path: str, file: Path, count: CountBytes) -> None:
        with self._reading(path), self._transfer(count) as (manager, report):
            manager.download(self._name, self._prefix + path, str(file), subscribers=[report])

    def list(self, folder: str = "") -> dict[str, datetime]:
        """When each object was written, by its path."""
        found = self._pages("list_objects_v2", "Contents", folder and f"{folder}/")
        return {path: each["LastModified"] for path, each in found}

    def delete(self, paths: Iterable[str]) -> None:
        for path in paths:
            with suppress(AbsentError), self._s3() as s3:
                s3.delete_object(Bucket=self._name, Key=self._prefix + path)

    def abort_uploads(self, ours: re.Pattern[str], started_before: datetime) -> None:
        """Unfinished multipart uploads are in no listing of objects, yet are charged for."""
        with suppress(DeniedError):  # no policy can give this right for a prefix alone
            for path, each in self._pages("list_multipart_uploads", "Uploads", ""):
                is_old = "Initiated" in each and each["Initiated"] <= started_before
                if is_old and ours.fullmatch(path):
                    with suppress(AbsentError), self._s3() as s3:
                        s3.abort_multipart_upload(
                            Bucket=self._name, Key=each["Key"], UploadId=each["UploadId"]
                        )

    @contextmanager
    def _reading(self, path: str) -> Iterator[None]:
        """S3 says "denied" of an absent object to whoever may not list the whole bucket."""
        try:
            yield
        except DeniedError as error:
            if path not in dict(self._pages("list_objects_v2", "Contents", path)):
                raise self._absence() from error
            raise

    def _pages(self, call: str, field: str, start: str) -> Iterator[tuple[str, Any]]:
        with suppress(AbsentError), self._s3() as s3:
            pages = s3.get_paginator(call).paginate(Bucket=self._name, Prefix=self._prefix + start)
            for page in pages:
                for each in page.get(field, ()):
                    yield each["Key"].removeprefix(self._prefix), each

    @contextmanager
    def _transfer(self, count: CountBytes) -> Iterator[tuple[Any, "_Report"]]:
        """The block begins a transfer, in parts and on several threads. Leaving it waits for that.

        `count` is called on this thread, so that it can raise to cancel the transfer.
        """
        parts = TransferConfig(num_download_attempts=PART_ATTEMPTS)
        with self._s3(_TRANSFER_CONFIG) as s3, TransferManager(s3, parts) as manager:
            yield manager, (report := _Report())
            while isinstance(news := report.news.get(), int):
                count(news)
            news.result()

    @contextmanager
    def _s3(self, config: Config = _CONFIG) -> Iterator[Any]:
        try:
            self._clients = clients = self._clients or self._connect()
            yield clients[config]
        except exceptions.ClientError as error:
            if (code := error.response["Error"].get("Code")) in _ABSENT:
                raise self._absence() from error
            if code in _BROKEN_OFF or _status(error) not in (400, 401, 403):
                raise self._outage(error) from error
            if code in _DENIED:
                raise DeniedError(self._refusal(error)) from error
            self._clients = {}  # the next call looks for credentials afresh
            raise ConfigurationError(self._refusal(error)) from error
        except RetriesExceededError as error:
            raise self._outage(error.last_exception) from error
        except (*_OUTAGES, S3DownloadFailedError) as error:
            raise self._outage(error) from error
        except exceptions.BotoCoreError as error:
            self._clients = {}
            raise ConfigurationError(self._refusal(error)) from error

    def _connect(self) -> dict[Config, Any]:
        """Both clients at once, since a replica drops its secret variables once it has loaded."""
        session = botocore.session.Session()
        region = self._region or session.get_config_variable("region") or "us-east-1"
        try:
            return {
                each: session.create_client("s3", region, endpoint_url=self._endpoint, config=each)
                for each in (_CONFIG, _TRANSFER_CONFIG)
            }
        except ValueError:  # its text quotes the endpoint, which may hold a secret
            raise ConfigurationError(
                f"The endpoint or the region of the artifact store {self.place} is not valid. "
                "Write them as in ?endpoint=http://HOST:PORT&region=us-east-1."
            ) from None

    def _absence(self) -> AbsentError:
        return AbsentError(f"Something was deleted from {self.place} meanwhile.")

    def _outage(self, error: Exception) -> StoreUnavailableError:
        return StoreUnavailableError(
            f"The artifact store {self.place} did not answer: {_gist(error)}. "
            "Trying again may help."
        )

    def _refusal(self, error: Exception) -> str:
        return (
            f"The artifact store {self.place} refused access: {_gist(error)}. Trying again will "
            "not help: check AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY or AWS_PROFILE, the "
            "region and the policy."
        )


class _Report:
    """Hears from a transfer's threads: counts of bytes, and at last its future."""

    def __init__(self) -> None:
        self.news = SimpleQueue[Any]()

    def on_progress(self, bytes_transferred: int, **_: object) -> None:
        self.news.put(bytes_transferred)

    def on_done(self, future: object, **_: object) -> None:
        self.news.put(future)


def _variable(*names: str) -> str | None:
    return next(filter(None, map(os.environ.get, names)), None)


def _gist(error: Exception) -> str:
    return str(error)[:400].rstrip(".: ")


def _status(error: Any) -> int:
    return int(error.response["ResponseMetadata"]["HTTPStatusCode"])
