"""What the HTTP front is told at start-up."""

from dataclasses import dataclass, field

MIB = 1024 * 1024


@dataclass(frozen=True, kw_only=True)
class ApiOptions:
    api_key: str | None = field(default=None, repr=False)
    max_decisions: int = 64
    max_queue: int = 32  # reported by /health until a model serves; deployments enforce their own
    max_body_bytes: int = 4 * MIB  # as sent, and after decompression
    max_held_body_bytes: int = 256 * MIB  # of all requests in progress together
    stall_seconds: float = 30.0  # how long a client may keep the server waiting
