"""How a container runs one model with no Paddock server behind it.

The model file travels in a variable, not a ConfigMap, so that changing it rolls the pods.
"""

import math

from paddock.errors import ConfigurationError
from paddock.runtimes.manifests import pods
from paddock.runtimes.manifests.pods import Manifest
from paddock.runtimes.rendering import to_yaml
from paddock.spec.submission import Submission

KEY_SECRET = "paddock"  # with the keys `api-key` and, for a gated model, `hf-token`
SCRIPT = (
    "set -e; folder=`mktemp -d`; "
    'printenv PADDOCK_MODEL_FILE > "$folder/model.yaml"; '
    'printenv PADDOCK_API_KEY > "$folder/key"; '
    'exec paddock run "$folder/model.yaml" --home "$folder/home" --api-key-file "$folder/key"'
)


def name_of(submission: Submission) -> str:
    return pods.service_name((submission.model_name or submission.model_repo).rpartition("/")[2])


def variables(submission: Submission, store: str | None) -> dict[str, str]:
    if submission.remote or submission.upload:
        raise ConfigurationError("A manifest needs a Hub id, or a folder inside the image.")
    fields = submission.model_dump(
        mode="json", exclude={"resources", "autoscaling"}, exclude_unset=True
    )
    fields = {name: value for name, value in fields.items() if value is not None or name == "arena"}
    settings = {
        "PADDOCK_MODEL_FILE": to_yaml(fields),
        "PADDOCK_THREADS": str(math.ceil(submission.resources.cpus or 1)),
        "PADDOCK_LOG_FORMAT": "json",
    }
    if submission.resources.gpus > 1:
        settings["PADDOCK_MODEL_FILE"] += to_yaml(
            {"resources": {"gpus": submission.resources.gpus}}
        )
    return settings | ({"PADDOCK_ARTIFACT_URL": store} if store else {})


def secrets() -> list[Manifest]:
    return [
        pods.from_secret("PADDOCK_API_KEY", KEY_SECRET, "api-key"),
        pods.from_secret("HF_TOKEN", KEY_SECRET, "hf-token", optional=True),
    ]
