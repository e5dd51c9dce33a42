"""Settles a model's context and KV memory against the options and the machine."""

from dataclasses import dataclass

from paddock.engine._kernels import PAGE_TOKENS
from paddock.engine.config import ModelConfig
from paddock.engine.kv_pool import page_bytes
from paddock.errors import ConfigurationError, OutOfMemoryError
from paddock.spec.deployment import EngineOptions

_MB = 2**20
_DEFAULT_CONTEXT = 8192
_DEFAULT_KV_CONTEXTS = 4
_PROCESS_BYTES = 150 * _MB  # Python, the tokenizer and a step's buffers


@dataclass(frozen=True)
class Budget:
    max_context: int
    pages: int
    memory_bytes: int  # with every page in use
    warnings: tuple[str, ...]


def plan_budget(
    config: ModelConfig, options: EngineOptions, weight_bytes: int, available_bytes: int
) -> Budget:
    warnings, remedy = [], "free some memory"
    if options.memory_mb and options.memory_mb * _MB < available_bytes:
        available_bytes, remedy = options.memory_mb * _MB, "raise --memory-mb"
    trained = config.trained_context
    context = min(options.max_context or _DEFAULT_CONTEXT, trained)
    if (options.max_context or 0) > trained:
        warnings.append(
            f"--max-context is {options.max_context}, and the model was trained for {trained} "
            f"tokens, so it serves {trained}."
        )
    page, context_pages = page_bytes(config), -(-context // PAGE_TOKENS)
    spare = available_bytes - weight_bytes - _PROCESS_BYTES
    if options.kv_cache_mb is None:
        # Half of what is spare, unless one full context needs more.
        roomy = min(_DEFAULT_KV_CONTEXTS * context_pages, spare // 2 // page)
        pages = max(roomy, min(context_pages, spare // page), 1)
    elif not (pages := options.kv_cache_mb * _MB // page):
        raise ConfigurationError(
            f"--kv-cache-mb {options.kv_cache_mb} is less than one page of this model's KV cache. "
            f"Give at least {_megabytes(page)}."
        )
    memory_bytes = weight_bytes + pages * page + _PROCESS_BYTES
    if memory_bytes > available_bytes:
        raise OutOfMemoryError(
            f"The model needs {_megabytes(memory_bytes)} MB of "
            f"memory ({_megabytes(weight_bytes)} for weights, {_megabytes(pages * page)} for the "
            f"KV cache, {_megabytes(_PROCESS_BYTES)} to run), and {available_bytes // _MB} MB is "
            f"available. Lower --kv-cache-mb, {remedy} or choose a smaller model."
        )
    if pages < context_pages:
        warnings.append(
            f"The KV cache ({_megabytes(pages * page)} MB) holds {pages * PAGE_TOKENS} tokens, "
            f"fewer than --max-context ({context}), and longer requests will be refused. Raise "
            f"--kv-cache-mb to {_megabytes(context_pages * page)}, or lower --max-context."
        )
    return Budget(context, pages, memory_bytes, tuple(warnings))


def _megabytes(size: int) -> int:
    return -(-size // _MB)
