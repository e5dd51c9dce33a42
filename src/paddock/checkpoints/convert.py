"""Brings an old checkpoint or an adapter to the one form that the rest of Paddock reads."""

import errno
import json
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from typing import Any

from safetensors import SafetensorError

from paddock.artifacts.manifest import CONFIG_FILE
from paddock.artifacts.staging import Staging
from paddock.checkpoints import host, layout
from paddock.checkpoints.layout import AdapterSource, Source, model_config
from paddock.checkpoints.reader import Checkpoint
from paddock.checkpoints.rewrite import needs_rewriting, rewrite
from paddock.errors import ArtifactError, CheckpointError
from paddock.spec.model_folders import flat_name, module_files, text_elsewhere, tokenizer_of_run
from paddock.spec.progress import ReportProgress
from paddock.text.files import TEMPLATE_FILES, TEXT_FILES, TextFiles, read_text
from paddock.text.tokenizer import Tokenizer


@contextmanager
def as_safetensors(source: Source, beside: Path, progress: ReportProgress) -> Iterator[Source]:
    """Plain safetensors and a tokenizer.json. What has to be made lasts until the block ends.

    An adapter is merged into its base.
    """
    with ExitStack() as stack:
        folder, borrowed = source.folder, text_elsewhere(source.folder)
        if need := conversion_needed(source.name, layout.list_folder(folder) | borrowed.keys()):
            host.require_torch(need)
        if isinstance(source, AdapterSource):
            from paddock.checkpoints.adapters.merge import merge

            folder = stack.enter_context(text_of(source, beside))
            with as_safetensors(source.base, beside, progress) as base, _reporting(folder):
                merge(source.folder, base.folder, model_config(source), folder, progress)
                _copy_text(source.folder, folder, ["generation_config.json"])  # over the base's
                if layout.is_classifier(config := layout.read_config(folder)):
                    (folder / CONFIG_FILE).write_text(
                        json.dumps(config | _as_trained(source, folder))
                    )
        elif need or borrowed or layout.find_adapter(layout.list_folder(folder)):
            folder = stack.enter_context(text_of(source, beside))
            with _reporting(folder):
                _bring_weights(source, folder, progress)
        if needs_rewriting(checkpoint := Checkpoint(folder)):
            folder = stack.enter_context(
                text_of(source.model_copy(update={"folder": folder}), beside)
            )
            with _reporting(folder):
                (folder / CONFIG_FILE).write_text(json.dumps(checkpoint.config))
                rewrite(checkpoint, folder, progress)
        yield Source(name=source.name, revision=source.revision, folder=folder)


@contextmanager
def text_of(source: Source, beside: Path) -> Iterator[Path]:
    """A new folder with all its files but the weights. An adapter's own replace its base's."""
    with _reporting(beside.parent):
        staging = Staging(beside)
    with closing(staging):
        with _reporting(folder := staging.folder):
            for each in (source.base, source) if isinstance(source, AdapterSource) else (source,):
                _copy_text(each.folder, folder, TEXT_FILES)
                names = layout.list_folder(each.folder) | tokenizer_of_run(each.folder).keys()
                if layout.has_tokenizer(names) and layout.TOKENIZER_FILE not in names:
                    _write_tokenizer(each.folder, folder)
            for name, path in module_files(source.folder).items():
                (folder / flat_name(name)).symlink_to(path.resolve())
        yield folder


def conversion_needed(model: str, names: layout.Names) -> str | None:
    """Reads on into "needs PyTorch"."""
    if layout.find_weights(model, names).endswith((".bin", ".bin.index.json")):
        return f"{model} has its weights in .bin files, and reading those safely"
    if layout.has_tokenizer(names) and layout.TOKENIZER_FILE not in names:
        return f"{model} has no {layout.TOKENIZER_FILE}, and making one"
    return None


def _as_trained(source: AdapterSource, merged: Path) -> dict[str, Any]:
    """What a reward model's config said while it was trained. An adapter does not save that."""
    before, files = model_config(source), TextFiles(merged)
    tokenizer, named = Tokenizer(files.tokenizer_json(), ()), files.named_tokens()
    pad, eos = (tokenizer.token_id(named.get(name, "")) for name in ("pad_token", "eos_token"))
    given = before.get("pad_token_id")
    choices = (given, pad, eos) if (source.folder / CONFIG_FILE).is_file() else (pad, given, eos)
    facts = {"pad_token_id": next((id for id in choices if id is not None), None)}
    # peft began to write its version at about the time that TRL began to end plain text with EOS.
    if "peft_version" not in layout.read_object(source.folder / layout.ADAPTER_CONFIG_FILE):
        facts["transformers_version"] = before.get("transformers_version")
    return facts


def _bring_weights(source: Source, folder: Path, progress: ReportProgress) -> None:
    weights = layout.find_weights(source.name, layout.list_folder(source.folder))
    shards = layout.list_shards(source.folder, weights)
    if weights in layout.PICKLE_FILES:
        from paddock.checkpoints.pretrained import convert_shards

        convert_shards([source.folder / shard for shard in shards], folder, progress)
        return
    for name in {weights, *shards}:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).symlink_to((source.folder / name).resolve())


def _copy_text(source: Path, folder: Path, names: Sequence[str]) -> None:
    found = {name: source / name for name in TEXT_FILES} | text_elsewhere(source)
    paths = {name: found[name] for name in names if found[name].is_file()}
    settings = paths.get("tokenizer_config.json")
    if TEMPLATE_FILES[0] in paths or (settings and "chat_template" in layout.read_object(settings)):
        for name in TEMPLATE_FILES:
            (folder / name).unlink(missing_ok=True)  # the base's, which would win
    for name, path in paths.items():
        (folder / name).write_bytes(read_text(path).encode())


def _write_tokenizer(source: Path, folder: Path) -> None:
    from paddock.checkpoints.pretrained import load_tokenizer

    (folder / layout.TOKENIZER_FILE).unlink(missing_ok=True)  # the base's
    load_tokenizer(source).save_pretrained(folder)
    if not (folder / layout.TOKENIZER_FILE).is_file():
        raise CheckpointError(
            f"The tokenizer in {source} has no {layout.TOKENIZER_FILE} form, which Paddock needs. "
            "Serve the model elsewhere, and use --backend openai."
        )


@contextmanager
def _reporting(folder: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, SafetensorError) as error:
        is_full = getattr(error, "errno", None) in (errno.ENOSPC, errno.EDQUOT)
        raise ArtifactError(
            f"Cannot write the converted model in {folder}: "
            f"{'the disk is full' if is_full else error}. It needs room for one more copy."
        ) from error
