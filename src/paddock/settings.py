"""The server's options. A flag beats a `PADDOCK_*` variable, which beats the config file."""

import difflib
import os
import re
import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, get_args

from pydantic import AfterValidator, Field, ValidationError, field_validator
from pydantic_settings import BaseSettings, EnvSettingsSource, InitSettingsSource

from paddock.errors import ConfigurationError
from paddock.spec.arena import ArenaOptions
from paddock.spec.cluster import KServeMode, RuntimeName
from paddock.spec.deployment import MAX_DEVICES, BackendChoice, Device, DraftMode, EngineOptions
from paddock.spec.hosts import is_loopback
from paddock.spec.quantization import Quantization
from paddock.user_files import read_text

MAX_CONFIG_BYTES = 1 << 20
MAX_KEY_FILE_BYTES = 4096
MAX_MODELS = 64

_Text = Annotated[str, Field(min_length=1, max_length=4096, pattern=r"^[^\x00-\x1f]*$")]


def _expand_user(path: Path) -> Path:
    if "\0" in str(path):
        raise ValueError("a path cannot hold a NUL character")
    try:
        return path.expanduser().absolute()
    except RuntimeError:
        raise ValueError("the ~ in it stands for no home folder") from None


def _origin(given: str) -> str:
    """As a browser writes it."""
    origin = given.lower().removesuffix("/")
    if not re.fullmatch(r"\*|[a-z][a-z0-9+.-]*://([a-z0-9._-]+|\[[0-9a-f:]+\])(:\d{1,5})?", origin):
        raise ValueError("an origin looks like https://app.example.com, with no path")
    return re.sub(r"^(http://.*):80$|^(https://.*):443$", r"\1\2", origin)


_Path = Annotated[Path, AfterValidator(_expand_user)]


class Settings(ArenaOptions):
    model: tuple[_Text, ...] = Field(default=(), max_length=MAX_MODELS)
    revision: _Text | None = None
    # These override a model file. The submission that they go into checks their ranges.
    model_repo: _Text | None = None
    cpus: float | None = None
    gpus: float | None = None
    accelerator_type: _Text | None = None
    min_replicas: int | None = None
    max_replicas: int | None = None
    remote_url: _Text | None = None
    remote_key_file: _Path | None = None
    backend: BackendChoice = "auto"
    quantization: Quantization | None = None
    max_kl: float | None = Field(default=None, ge=0)
    host: _Text = "127.0.0.1"
    port: int = Field(default=8000, ge=0, le=65535)
    home: _Path = Field(default=Path("~/.paddock"), validate_default=True)
    api_key_file: _Path | None = None
    cors_origin: tuple[Annotated[_Text, AfterValidator(_origin)], ...] = Field((), max_length=64)
    threads: int | None = Field(default=None, ge=1, le=1024)
    max_context: int | None = Field(default=None, ge=2, le=1 << 24)
    kv_cache_mb: int | None = Field(default=None, ge=1, le=1 << 24)
    adapter_memory_mb: int | None = Field(default=None, ge=1, le=1 << 24)
    memory_mb: int | None = Field(default=None, ge=1, le=1 << 26)
    devices: tuple[Device, ...] = Field(default=(), max_length=MAX_DEVICES)
    gpu_memory_mb: int | None = Field(default=None, ge=1, le=1 << 24)
    deterministic: bool = False
    draft: _Text = "auto"
    database_url: _Text | None = Field(default=None, repr=False)
    artifact_url: _Text | None = None
    store_turns: float | None = Field(default=None, gt=0, le=3650)  # days
    runtime: RuntimeName = "local"
    ray_address: _Text | None = None
    kubeconfig: _Path | None = None
    namespace: _Text | None = None
    image: _Text | None = None
    service_account: _Text | None = None
    kserve_mode: KServeMode = "auto"
    rubric_file: _Path | None = None
    reward_model: _Text | None = None
    reward_label: _Text | None = None
    evaluate: bool | None = None  # None: on for `serve`, and off otherwise
    max_latency: float | None = Field(default=None, gt=0, le=86_400)
    target_latency: float = Field(default=5.0, gt=0, le=86_400)
    max_jobs: int | None = Field(default=None, ge=1, le=4096)
    stage_seconds: float = Field(default=21_600.0, gt=0, le=30 * 86_400)
    max_queue: int = Field(default=32, ge=1, le=4096)
    max_decisions: int = Field(default=64, ge=1, le=4096)
    stress_requests: int = Field(default=5, ge=0, le=1000)
    sanity_check: bool = True
    drain_seconds: float = Field(default=25.0, ge=0, le=86_400)
    hang_seconds: float = Field(default=60.0, ge=1, le=86_400)
    log_level: Literal["debug", "info", "warning", "error"] = "info"
    log_format: Literal["console", "json"] = "console"

    @field_validator("model", "devices", "eligibility", "cors_origin", mode="before")
    @classmethod
    def _split_at_commas(cls, given: object) -> object:
        return [part.strip() for part in given.split(",")] if isinstance(given, str) else given

    @property
    def engine(self) -> EngineOptions:
        own = set(EngineOptions.model_fields) - {"memory_mb", "gpus"}  # ours mean something else
        return EngineOptions(
            **self.model_dump(include=own - {"draft"} if self.draft_model else own)
        )

    @property
    def draft_model(self) -> str | None:
        return None if self.draft in get_args(DraftMode) else self.draft


_PATHS = ("home", "api_key_file", "remote_key_file", "rubric_file", "kubeconfig")
_SWITCHES = ("deterministic", "evaluate", "sanity_check", "control_length", "retire_on_judge_votes")


class _Variables(EnvSettingsSource):
    def prepare_field_value(self, name: str, field: Any, value: Any, is_complex: bool) -> Any:
        text = (value or "").strip()
        # Kubernetes sets PADDOCK_PORT=tcp://... in every pod beside a service named paddock.
        return text if text and not text.startswith("tcp://") else None


def load_settings(flags: Mapping[str, Any], config: Path | None = None) -> Settings:
    """A flag that is None, or a variable that is empty, counts as not given."""
    flags = {name: flag for name, flag in flags.items() if flag not in (None, (), [])}
    path = config or os.environ.get("PADDOCK_CONFIG")
    in_file, origins = _read_config(Path(path)) if path else ({}, {})

    class Merged(BaseSettings, Settings, env_prefix="PADDOCK_"):  # type: ignore[misc]
        """A plain `Settings` reads no variables."""

        @classmethod
        def settings_customise_sources(cls, *_: Any, **sources: Any) -> Any:
            return sources["init_settings"], _Variables(cls), InitSettingsSource(cls, in_file)

    try:
        return Merged(**flags)
    except ValidationError as error:
        origins |= {name: f"PADDOCK_{name.upper()}" for name in _Variables(Merged)()}
        origins |= {name: "--" + name.replace("_", "-") for name in flags}
        problems = [_explain(str(each["loc"][0]), each["msg"], origins) for each in error.errors()]
        raise ConfigurationError("\n".join(dict.fromkeys(problems))) from None


def read_api_key(settings: Settings) -> str | None:
    """The admin key. Without one, the server may listen on this machine alone."""
    path = settings.api_key_file
    if path is None:
        if not is_loopback(settings.host):
            raise ConfigurationError(
                f"--host {settings.host} would let other machines use the server without a key. "
                "Put a key in a file and pass --api-key-file, or use --host 127.0.0.1."
            )
        if "*" in settings.cors_origin:
            raise ConfigurationError(
                "--cors-origin '*' would let every web page use the server without a key. "
                "Name the page's origin, or pass --api-key-file."
            )
        return None
    return read_key(path, "API key file")


def read_key(path: Path, what: str) -> str:
    key = read_text(path, what=what, max_bytes=MAX_KEY_FILE_BYTES).strip()
    if not re.fullmatch(r"[!-~]+", key):
        raise ConfigurationError(
            f"The {what} {path} must hold one line: a key of printable ASCII characters "
            "without spaces. `openssl rand -hex 32` makes one."
        )
    return key


def _read_config(path: Path) -> tuple[dict[str, Any], dict[str, str]]:
    """Each option's value, and how an error should name it."""
    text = read_text(path, what="config file", max_bytes=MAX_CONFIG_BYTES)
    try:
        table = tomllib.loads(text.replace("\xa0", " "))  # as a web page has them
    except (ValueError, RecursionError) as error:
        cause = error if isinstance(error, ValueError) else "it is nested too deeply"
        raise ConfigurationError(
            f"The config file {path} is not valid TOML: {cause}. "
            'Write one option a line, such as: host = "127.0.0.1"'
        ) from None
    values, origins = {}, {}
    for key, value in table.items():
        name, origin = key.lower().replace("-", "_"), f"{key!r} in {path}"
        if name in values:
            raise ConfigurationError(f"{origin} is given twice. Keep one spelling.")
        if isinstance(value, bool) and name not in _SWITCHES:  # or true would be read as 1
            value = str(value)
        if name == "model" and isinstance(value, str):  # one folder, whose name may have a comma
            value = [value]
        if name == "devices" and isinstance(value, list):
            value = [str(device) for device in value]
        if name in _PATHS and isinstance(value, str) and value[:1] != "~":
            value = path.parent / value
        values[name], origins[name] = value, origin
    return values, origins


def _explain(name: str, problem: str, origins: Mapping[str, str]) -> str:
    origin = origins.get(name, f"The default of --{name}")
    if name in Settings.model_fields:
        return f"{origin} is not valid: {problem[0].lower()}{problem[1:]}."
    known = [field.replace("_", "-") for field in Settings.model_fields]
    close = difflib.get_close_matches(name, known, n=1)
    hint = f"Did you mean {close[0]!r}?" if close else "`paddock run --help` lists them."
    return f"{origin} is not an option. {hint}"
