"""The one place where a backend is chosen."""

from paddock.artifacts.reader import Artifact
from paddock.backends.adapter import TextAdapter
from paddock.backends.native import NativeModel
from paddock.backends.protocol import Backend
from paddock.errors import ConfigurationError
from paddock.spec.deployment import ReplicaSpec
from paddock.text.codec import TextCodec


def open_backend(spec: ReplicaSpec) -> Backend:
    """Blocks while the model loads."""
    if spec.artifact is None:
        raise ConfigurationError("No backend serves a remote model.")
    artifact = Artifact(spec.artifact)
    codec = TextCodec.from_folder(artifact.folder)
    return TextAdapter(NativeModel(artifact, spec.engine, codec.vocabulary_size), codec)
