"""The one way in to transformers' model classes. No code from a checkpoint or the Hub is run."""

import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
import transformers
from accelerate import init_empty_weights  # type: ignore[import-untyped]
from transformers.models.auto import modeling_auto

from paddock.errors import CheckpointError, PaddockError
from paddock.prepare import layout

transformers.logging.disable_progress_bar()  # type: ignore[no-untyped-call]


def obstacle(config: Mapping[str, Any]) -> str | None:
    """Why transformers could not run the model, if it could not."""
    model_type, name = str(config.get("model_type")), layout.class_name(config)
    if layout.is_classifier(config):
        is_known = model_type in modeling_auto.MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING_NAMES
    else:
        # BERT and BART have causal classes too, which their usual checkpoints do not fit.
        causal = modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.get(model_type)
        fits = name in (None, causal) or str(name).endswith(("CausalLM", "ConditionalGeneration"))
        is_known = bool(causal) and fits and not config.get("is_encoder_decoder")
    if is_known:
        return None
    return (
        f"transformers {transformers.__version__} does not know {name or model_type!r:.80} as a "
        "causal language model or a sequence classifier"
    )


def skeleton(config: Mapping[str, Any]) -> Any:
    """The unquantized model, with shapes in place of its parameters."""
    plain = {key: value for key, value in config.items() if key != "quantization_config"}
    with explaining("config.json"), init_empty_weights():
        parsed = _parse(plain)
        model = _auto_class(config).from_config(parsed, dtype="float32", trust_remote_code=False)
    model.tie_weights()
    return model.eval()


def check_size(config: Mapping[str, Any], weight_bytes: int) -> None:
    """transformers makes every tensor that a config calls for before it says that one is absent."""
    parameters = skeleton(config).num_parameters()
    if parameters > 8 * weight_bytes:
        raise CheckpointError(
            f"config.json describes {parameters:,} parameters, and the weights have only "
            f"{weight_bytes:,} bytes. Use the config.json that was saved with these weights."
        )


def load(folder: Path, config: Mapping[str, Any], *, new_head: bool = False, **options: Any) -> Any:
    """transformers fills a tensor that is missing with noise. This refuses."""
    with explaining(str(folder)):
        model, report = _auto_class(config).from_pretrained(
            folder,
            config=_parse(config),
            use_safetensors=True,
            trust_remote_code=False,
            use_kernels=False,  # by default it downloads some, on a GPU
            local_files_only=True,
            output_loading_info=True,
            ignore_mismatched_sizes=True,  # its own refusal does not name the tensor
            **options,
        )
    for name, stored, expected in sorted(report["mismatched_keys"]):
        raise CheckpointError(
            f"Tensor {name} has the shape {list(stored)}, and config.json calls for "
            f"{list(expected)}. Use the config.json that was saved with these weights."
        )
    body = model.base_model_prefix + "." if new_head else ""
    if missing := sorted(name for name in report["missing_keys"] if name.startswith(body)):
        raise CheckpointError(
            f"The checkpoint has no tensor {missing[0]}, which its config.json calls for. "
            "Save the whole model with `save_pretrained()`."
        )
    return model.eval()


@contextmanager
def explaining(what: str) -> Iterator[None]:
    """The library's failures have no common class."""
    try:
        yield
    except (PaddockError, MemoryError, torch.OutOfMemoryError):
        raise
    except Exception as error:
        cause = " ".join(str(error).split())[:400]
        raise CheckpointError(
            f"transformers cannot load {what} ({type(error).__name__}: {cause}). "
            "Check that the model loads in transformers, without `trust_remote_code`."
        ) from error


def _parse(config: Mapping[str, Any]) -> Any:
    plain = json.loads(json.dumps(dict(config)), object_hook=_without_kernels)
    return transformers.CONFIG_MAPPING[config["model_type"]].from_dict(plain)


def _without_kernels(fields: dict[str, Any]) -> dict[str, Any]:
    """Such fields can name a repo on the Hub, whose code transformers would fetch and run."""
    names = ("attn_implementation", "experts_implementation")
    return {key: value for key, value in fields.items() if not any(n in key for n in names)}


def _auto_class(config: Mapping[str, Any]) -> Any:
    if layout.is_classifier(config):
        return transformers.AutoModelForSequenceClassification
    return transformers.AutoModelForCausalLM
