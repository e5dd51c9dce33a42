"""What a Trainer leaves: a run's folder, with a `checkpoint-N` folder in it for each save."""

import os
import re
from pathlib import Path, PurePath

from paddock.errors import CheckpointError

_CHECKPOINT = re.compile(r"checkpoint-[0-9]{1,20}")
_TOKENIZER = ("tokenizer.json", "tokenizer_config.json")
_WITH_TOKENIZER = ("special_tokens_map.json", "chat_template.jinja", "chat_template.json")


def folder_name(folder: PurePath) -> str:
    """Every run has a `checkpoint-500`, so that name takes the run's with it."""
    is_checkpoint = _CHECKPOINT.fullmatch(folder.name) and folder.parent.name
    return f"{folder.parent.name}/{folder.name}" if is_checkpoint else folder.name


def tokenizer_of_run(folder: Path) -> dict[str, Path]:
    """By name, the run's files that stand in for a checkpoint's missing tokenizer."""
    folder = folder.resolve()
    if not _lacks_tokenizer(folder) or not _holds(folder.parent, "tokenizer.json"):
        return {}
    return {
        name: folder.parent / name
        for name in (*_TOKENIZER, *_WITH_TOKENIZER)
        if _holds(folder.parent, name) and not _holds(folder, name)
    }


def check_servable(folder: Path) -> None:
    """Refuses a run that has no model of its own, and a checkpoint with no tokenizer at hand."""
    if _holds(folder, "adapter_config.json"):  # its base model has a tokenizer
        return
    if not _holds(folder, "config.json"):
        saves = [path for path in folder.glob("checkpoint-*") if _CHECKPOINT.fullmatch(path.name)]
        if newest := max(saves, key=lambda path: (len(path.name), path.name), default=None):
            raise CheckpointError(
                f"{folder} holds checkpoints, and no model of its own. Name one, such as {newest}."
            )
    elif _lacks_tokenizer(folder.resolve()) and not tokenizer_of_run(folder):
        raise CheckpointError(
            f"{folder} has no tokenizer, nor has the folder above it. Save there the one that it "
            "was trained with, and every checkpoint of the run will use it: "
            f"AutoTokenizer.from_pretrained(BASE).save_pretrained({str(folder.resolve().parent)!r})"
        )


def _lacks_tokenizer(folder: Path) -> bool:
    return bool(_CHECKPOINT.fullmatch(folder.name)) and not _holds(folder, *_TOKENIZER)


def _holds(folder: Path, *names: str) -> bool:
    # Unlike Path's method, this never raises.
    return any(os.path.isfile(folder / name) for name in names)  # noqa: PTH113
