"""An S3 bucket: its URL, its two clients, and their failures put into words.

obstore moves the data. It can neither create a bucket nor list unfinished uploads; botocore can.
"""

import os
import re
from collections.abc import Iterator
from contextlib import closing, contextmanager
from datetime import datetime, timedelta
from functools import cached_property
from typing import Any
from urllib.parse import parse_qsl

import obstore.exceptions
from obstore.store import S3Store

from paddock.errors import ConfigurationError, PaddockError, StoreUnavailableError

_URL = re.compile(r"s3://([a-z0-9][a-z0-9.-]{1,61}[a-z0-9])((?:/[\w-][\w.-]*)*)/?(?:\?([^@]*))?")
_RETRIES = 3
_CONNECT_SECONDS = 5
_SILENCE_SECONDS = 60
_REFUSALS = (obstore.exceptions.PermissionDeniedError, obstore.exceptions.UnauthenticatedError)


class Bucket:
    def __init__(self, url: str) -> None:
        match = _URL.fullmatch(url)
        options = dict(parse_qsl(match[3] or "", keep_blank_values=True)) if match else {}
        self._endpoint = options.pop("endpoint", None) or _variable(
            "AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL", "AWS_ENDPOINT"
        )
        self._region = options.pop("region", None) or _variable("AWS_REGION", "AWS_DEFAULT_REGION")
        if not match or options or not re.match(r"https?://[\w\[]", self._endpoint or "https://s3"):
            raise ConfigurationError(  # without the URL, which may hold a secret
                "An S3 store's URL is s3://BUCKET/PREFIX, with ?endpoint=http://HOST:PORT and "
                "&region=NAME if needed. Credentials go in AWS_ACCESS_KEY_ID and "
                "AWS_SECRET_ACCESS_KEY, never in the URL."
            )
        self._name, self._prefix = match[1], match[2].strip("/")
        self.place = f"s3://{match[1]}{match[2]}"

    @cached_property
    def objects(self) -> S3Store:
        config: Any = {"endpoint": self._endpoint, "region": self._region}
        return S3Store(
            self._name,
            prefix=self._prefix or None,
            config={name: value for name, value in config.items() if value},  # type: ignore[arg-type]
            client_options={
                "allow_http": True,
                "connect_timeout": timedelta(seconds=_CONNECT_SECONDS),
                "read_timeout": timedelta(seconds=_SILENCE_SECONDS),
                "timeout": timedelta(days=1),  # covers a whole file, however large
            },
            retry_config={"max_retries": _RETRIES},
        )

    def create_if_missing(self) -> None:
        with self._botocore() as client:
            try:
                client.head_bucket(Bucket=self._name)
                return
            except client.exceptions.ClientError as error:
                if _status(error) != 404:
                    raise
            region = self._region or "us-east-1"
            where = {"CreateBucketConfiguration": {"LocationConstraint": region}}
            try:
                client.create_bucket(Bucket=self._name, **({} if region == "us-east-1" else where))
            except client.exceptions.ClientError as error:
                if _status(error) != 409:  # another server was quicker
                    raise

    def abort_uploads(self, ours: re.Pattern[str], started_before: datetime) -> None:
        """Unfinished multipart uploads are in no listing of objects, yet are charged for."""
        prefix = f"{self._prefix}/" if self._prefix else ""
        with self._botocore() as client:
            pages = client.get_paginator("list_multipart_uploads")
            for page in pages.paginate(Bucket=self._name, Prefix=prefix):
                for upload in page.get("Uploads", ()):
                    name = upload["Key"]
                    old = "Initiated" in upload and upload["Initiated"] <= started_before
                    if old and ours.fullmatch(name.removeprefix(prefix)):
                        client.abort_multipart_upload(
                            Bucket=self._name, Key=name, UploadId=upload["UploadId"]
                        )

    @contextmanager
    def reporting(self) -> Iterator[None]:
        try:
            yield
        except obstore.exceptions.BaseError as error:
            cause = str(error).partition("\n")[0]
            refused = isinstance(error, _REFUSALS) or re.search(r"status code: 40[013]", cause)
            raise self._failure(cause, refused=bool(refused)) from error

    @contextmanager
    def _botocore(self) -> Iterator[Any]:
        from botocore import config, exceptions, session  # slow to import, and seldom needed

        options = config.Config(
            connect_timeout=_CONNECT_SECONDS,
            read_timeout=_SILENCE_SECONDS,
            retries={"max_attempts": 1},
        )
        try:
            client = session.Session().create_client(
                "s3", self._region or "us-east-1", endpoint_url=self._endpoint, config=options
            )
            with closing(client):
                yield client
        except exceptions.ClientError as error:
            raise self._failure(str(error), refused=_status(error) in (400, 401, 403)) from error
        except (exceptions.ConnectionError, exceptions.HTTPClientError) as error:
            raise self._failure(str(error), refused=False) from error
        except exceptions.BotoCoreError as error:
            raise self._failure(str(error), refused=True) from error

    def _failure(self, cause: str, *, refused: bool) -> PaddockError:
        cause = cause.partition("<?xml")[0][:400].rstrip(".: ")  # a refusal's body names the key
        if refused:
            return ConfigurationError(
                f"The artifact store {self.place} refused access: {cause}. Trying again will not "
                "help: check AWS_ACCESS_KEY_ID, AWS_SECRET_ACCESS_KEY, the region and the policy."
            )
        return StoreUnavailableError(
            f"The artifact store {self.place} did not answer: {cause}. Trying again may help."
        )


def _variable(*names: str) -> str | None:
    return next(filter(None, map(os.environ.get, names)), None)


def _status(error: Any) -> int:
    return int(error.response["ResponseMetadata"]["HTTPStatusCode"])
