"""What a process starts with. Children read models' files, so each inherits few variables."""

import gc
import os
import re
from fnmatch import fnmatchcase

# What any Python program needs in order to start.
_BASIC = (
    *("PATH", "HOME", "USER", "LOGNAME", "LANG", "LANGUAGE", "LC_*", "TZ", "TMPDIR", "XDG_*"),
    *("PYTHON*", "VIRTUAL_ENV", "CONDA_PREFIX", "LD_*", "DYLD_*", "MALLOC_*", "GLIBC_TUNABLES"),
)
COMPUTE = (
    *("PADDOCK_ISA", "OMP_*", "KMP_*", "MKL_*", "OPENBLAS_*", "RAYON_*", "TOKENIZERS_*"),
    *("CUDA*", "CUBLAS_*", "NVIDIA_*", "NCCL_*", "GLOO_*", "ROCR_*", "HIP_*", "HSA_*"),
    *("TORCH*", "PYTORCH_*", "TRITON_*", "VLLM_*", "FLASHINFER_*", "CC", "CXX", "HF_HOME"),
)
NETWORK = ("*_proxy", "*_PROXY", "SSL_CERT_*", "*_CA_BUNDLE", "NETRC")
HUB_AND_STORE = ("HF_*", "HUGGING*", "AWS_*")

_SECRET = re.compile(r"(^|_)(KEY|TOKEN|SECRET|CREDENTIALS?)(_|$)|PASSWORD|DATABASE_URL", re.I)
_USUAL_THRESHOLDS = gc.get_threshold()


def inherited(*patterns: str, with_secrets: tuple[str, ...] = ()) -> dict[str, str]:
    """The basic variables and those that match, but no secret unless `with_secrets` matches it."""
    return {
        name: value
        for name, value in os.environ.items()
        if _matches(name, with_secrets)
        or (_matches(name, _BASIC + patterns) and not _SECRET.search(name))
    }


def forget_secrets(*, but: str) -> None:
    """For a process that another program started, with whatever variables that one had."""
    for name in [name for name in os.environ if _SECRET.search(name)]:
        if not fnmatchcase(name, but):
            del os.environ[name]


def collect_garbage_rarely() -> None:
    """Imports make many objects and little garbage, so collecting only slows a process's start."""
    gc.set_threshold(20_000, 10, 100)


def collect_garbage_as_usual() -> None:
    """For a process that has started, and will live long."""
    gc.set_threshold(*_USUAL_THRESHOLDS)


def _matches(name: str, patterns: tuple[str, ...]) -> bool:
    return any(fnmatchcase(name, pattern) for pattern in patterns)
