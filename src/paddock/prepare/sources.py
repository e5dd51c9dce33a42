"""A LoRA adapter as a source: it stands for the model that merging it would give."""

from pathlib import Path
from typing import Any

from paddock.errors import CheckpointError
from paddock.prepare import layout
from paddock.prepare.config_limits import check_adapter_config
from paddock.spec.preparation import Source


class AdapterSource(Source):
    base: Source


def base_model(folder: Path) -> tuple[str, str | None]:
    """The name and the revision of the model that an adapter was trained on."""
    path = folder / layout.ADAPTER_CONFIG_FILE
    adapter = layout.read_object(path)
    if (kind := adapter.get("peft_type")) != "LORA":
        raise CheckpointError(
            f"In {path}, `peft_type` is {kind!r:.40}, and Paddock merges 'LORA' alone. Merge it "
            "with peft's `merge_and_unload()`, call `save_pretrained()`, and name that folder."
        )
    check_adapter_config(adapter)
    name, revision = adapter.get("base_model_name_or_path"), adapter.get("revision")
    if not name or not isinstance(name, str):
        raise CheckpointError(f"{path} names no base model. Set `base_model_name_or_path` in it.")
    return name, revision if isinstance(revision, str) else None


def model_config(source: Source) -> dict[str, Any]:
    """The config.json of the model to be served."""
    if not isinstance(source, AdapterSource):
        return layout.read_config(source.folder)
    config = layout.read_config(source.base.folder)
    if layout.quantization_method(config):
        raise CheckpointError(
            f"The adapter's base model, {source.base.name}, is quantized, and LoRA cannot be "
            f"merged into that. In {layout.ADAPTER_CONFIG_FILE}, set `base_model_name_or_path` "
            "to the unquantized model."
        )
    task = layout.read_object(source.folder / layout.ADAPTER_CONFIG_FILE).get("task_type")
    if task == "SEQ_CLS" and not layout.is_classifier(config):
        family = (layout.class_name(config) or "").partition("For")[0].removesuffix("LMHeadModel")
        config["architectures"] = [family + layout.CLASSIFIER_SUFFIX]
    return config
