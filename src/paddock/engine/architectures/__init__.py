"""One file an architecture: its name, what config.json may leave out, and its layer."""

from collections.abc import Mapping
from typing import Any

from paddock.engine.architectures import llama, mistral, qwen2, qwen3
from paddock.engine.config import ModelConfig
from paddock.engine.graph import HIDDEN, LOGITS, Graph, Linear, Projection
from paddock.errors import CheckpointError

_BY_MODEL_TYPE = {"llama": llama, "mistral": mistral, "qwen2": qwen2, "qwen3": qwen3}
_GENERATES, _CLASSIFIES = "ForCausalLM", "ForSequenceClassification"


def check_supported(config: Mapping[str, Any]) -> None:
    build_graph(config)


def build_graph(config: Mapping[str, Any]) -> Graph:
    model_type, classes = str(config.get("model_type")), config.get("architectures")
    class_name = str(classes[0]) if isinstance(classes, list) and classes else None
    architecture = _BY_MODEL_TYPE.get(model_type)
    task = _CLASSIFIES if class_name and class_name.endswith(_CLASSIFIES) else _GENERATES
    known = architecture.NAME + task if architecture else ""
    # Early conversions spell Llama's class "LLaMAForCausalLM".
    if not architecture or (class_name or known).lower() != known.lower():
        supported = ", ".join(module.NAME + task for module in _BY_MODEL_TYPE.values())
        raise CheckpointError(
            f"The architecture {class_name or model_type!r:.80} is not supported. "
            f"Choose a model whose config.json names one of: {supported}."
        )
    model = ModelConfig.parse({**architecture.DEFAULTS, **config})
    labels = model.labels if task == _CLASSIFIES else ()
    head = Projection("score", len(labels)) if labels else Projection("lm_head", model.vocab_size)
    return Graph(
        architecture=known,
        config=model,
        embedding="model.embed_tokens.weight",
        layers=tuple(architecture.layer(model, i) for i in range(model.num_hidden_layers)),
        head=Linear(
            "head",
            source=HIDDEN,
            target=LOGITS,
            width=model.hidden_size,
            norm="model.norm.weight",
            projections=(head,),
        ),
        labels=labels,
    )
