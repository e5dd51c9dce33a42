"""The exception tree. An error keeps its class and code across processes and over HTTP."""

from collections.abc import Mapping
from typing import Any

_BY_CODE: dict[str, type["PaddockError"]] = {}


class PaddockError(Exception):
    """A failure whose message names the cause and, where there is one, the remedy."""

    code = "internal_error"
    status = 500

    def __init__(self, message: str, *, param: str | None = None) -> None:
        super().__init__(message)
        self.message = message
        self.param = param

    def __init_subclass__(cls) -> None:
        _BY_CODE.setdefault(cls.code, cls)

    def to_wire(self) -> dict[str, Any]:
        return {"code": self.code, "message": self.message, "param": self.param}

    @staticmethod
    def from_wire(data: Mapping[str, Any]) -> "PaddockError":
        code = str(data.get("code") or PaddockError.code)
        error = _BY_CODE.get(code, PaddockError)(
            str(data.get("message", "")), param=data.get("param")
        )
        error.code = code  # a newer server may have codes with no class here
        return error


class InvalidRequestError(PaddockError):
    """The request is malformed, or asks for something that the model cannot do."""

    code = "invalid_request"
    status = 400


class ContextLengthError(InvalidRequestError):
    """A prompt and its completion do not fit the context."""

    code = "context_length_exceeded"


class DecisionTooLargeError(InvalidRequestError):
    """A decision request has too many tokens or too many questions."""

    code = "decision_too_large"
    status = 422


class BodyTooLargeError(InvalidRequestError):
    """The request body is past the size limit."""

    code = "body_too_large"
    status = 413


class UnsupportedBodyError(InvalidRequestError):
    """The request body is in a format or an encoding that the server does not read."""

    code = "unsupported_body"
    status = 415


class RouteNotFoundError(InvalidRequestError):
    """Nothing has that path or id."""

    code = "not_found"
    status = 404


class MethodNotAllowedError(InvalidRequestError):
    """The route does not take that method."""

    code = "method_not_allowed"
    status = 405


class UnauthorizedError(PaddockError):
    """The key is missing or wrong."""

    code = "unauthorized"
    status = 401


class ForbiddenError(PaddockError):
    """The caller may not do this."""

    code = "forbidden"
    status = 403


class ModelNotFoundError(PaddockError):
    """No deployed model has that name."""

    code = "model_not_found"
    status = 404


class ConflictError(PaddockError):
    """The thing's present state does not allow that."""

    code = "conflict"
    status = 409


class QuotaError(ForbiddenError):
    """The caller has used up their allowance."""

    code = "quota_exceeded"


class BusyError(PaddockError):
    """The model's queue is full. Try again shortly."""

    code = "busy"
    status = 429
    retry_seconds = 1


class RateLimitError(BusyError):
    """The caller has sent too much. Try again after `retry_seconds`."""

    code = "rate_limited"


class UnavailableError(PaddockError):
    """The server or a replica is starting, stopping or out of reach."""

    code = "unavailable"
    status = 503


class OutOfMemoryError(PaddockError):
    """The request or the model can never fit the memory it has been given."""

    code = "out_of_memory"
    status = 503


class NumericalError(PaddockError):
    """The model produced values that are not finite."""

    code = "numerical_error"


class SchemaMismatchError(PaddockError):
    """A reply breaks a rule of its schema that could be checked only once it was written."""

    code = "schema_mismatch"
    status = 422


class ConfigurationError(PaddockError):
    """A setting, or the machine, does not allow what was asked."""

    code = "invalid_configuration"


class DownloadError(PaddockError):
    """A model could not be fetched."""

    code = "download_failed"


class CheckpointError(PaddockError):
    """A checkpoint is damaged, or of a kind that is not supported."""

    code = "invalid_checkpoint"


class ArtifactError(PaddockError):
    """An artifact could not be written, or is damaged."""

    code = "invalid_artifact"


class DamagedObjectError(ArtifactError):
    """A stored folder is missing or corrupt. Fetching again will not help; storing it anew will."""

    code = "damaged_object"


class DatabaseUnavailableError(UnavailableError):
    """The database is out of reach, or its disk is full."""

    code = "database_unavailable"


class StoreUnavailableError(UnavailableError):
    """The artifact store is out of reach, perhaps for a moment."""

    code = "store_unavailable"


class FidelityError(PaddockError):
    """A quantized model strays too far from the original."""

    code = "fidelity_too_low"


class StageError(PaddockError):
    """A submission did not get through its pipeline."""

    code = "stage_failed"


class StressCheckError(PaddockError):
    """A new deployment failed its trial requests."""

    code = "stress_check_failed"


class JudgeRefusedError(PaddockError):
    """The judge model did too badly on the built-in cases to be trusted."""

    code = "judge_refused"
    status = 503
