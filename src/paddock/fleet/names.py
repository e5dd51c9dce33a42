"""Ids for the models that a server starts with."""

from collections import Counter
from collections.abc import Iterable
from pathlib import Path

from paddock.spec.ids import slugify, submission_id


def assign_ids(models: Iterable[str]) -> dict[str, str]:
    """Map each distinct Hub id or folder to a submission id, in the order given."""
    ids: dict[str, str] = {}
    submissions: Counter[str] = Counter()
    for model in dict.fromkeys(models):
        folder = local_folder(model)
        name = folder.name if folder else model
        slug = slugify(name)
        while model not in ids:
            submissions[slug] += 1
            candidate = submission_id(name, submissions[slug], keep_end=folder is not None)
            if candidate not in ids.values():  # two long names may share a cut slug and a hash
                ids[model] = candidate
    return ids


def local_folder(model: str) -> Path | None:
    """The folder that a model's name stands for, or None for a Hub id."""
    try:
        path = Path(model).expanduser()
        return path.resolve() if path.is_dir() else None
    except (OSError, RuntimeError):  # not a usable path; the download stage says what is wrong
        return None
