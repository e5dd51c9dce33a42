"""The server's way into S3, which it passes on to its replicas and stages as a secret."""

import os

CREDENTIALS = ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN")
_PLACE = ("AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL", "AWS_REGION", "AWS_DEFAULT_REGION")


def store_variables() -> dict[str, str]:
    return {name: os.environ[name] for name in CREDENTIALS + _PLACE if name in os.environ}
