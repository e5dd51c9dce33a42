"""A submission being assembled from a file, which remembers where each field came from."""

import difflib
from pathlib import Path
from typing import Any, get_args

from pydantic import BaseModel, ValidationError

from paddock.errors import ConfigurationError
from paddock.model_files.document import Node
from paddock.spec.submission import Submission

_MAX_PROBLEMS = 20

Place = tuple[str, ...]


class Draft:
    def __init__(self, root: Node | None) -> None:
        self.notes: list[str] = []
        self._root = root
        self._fields: dict[str, Any] = {}
        self._origins: dict[Place, Node | str] = {}

    def get(self, field: str) -> Any:
        value: Any = self._fields
        for name in field.split("."):
            value = value.get(name) if isinstance(value, dict) else None
        return value

    def set(self, field: str, value: object, origin: Node | str) -> None:
        """`field` is a dotted path. `origin` is the file's key, or a flag."""
        *parents, name = place = tuple(field.split("."))
        section = self._fields
        for parent in parents:
            if not isinstance(section.get(parent), dict):
                section[parent] = {}
            section = section[parent]
        section[name] = value
        self._origins[place] = origin

    def copy(self, field: str, *nodes: Node) -> None:
        """Fill a field from the first of the keys that is present."""
        if node := next(filter(None, nodes), None):
            self.set(field, node.take(), node)

    def find_folders_beside(self, file: Path) -> None:
        """A relative path means the same wherever the command is run."""
        for field in ("model_repo", "reward_model"):
            path = self._fields.get(field)
            if isinstance(path, str) and path.startswith(("./", "../")) and path.isprintable():
                self._fields[field] = str((file.parent / path).resolve())

    def finish(self) -> Submission:
        try:
            return Submission.model_validate(self._fields)
        except ValidationError as error:
            problems = dict.fromkeys(map(self._explain, error.errors()))
            raise ConfigurationError("\n".join(list(problems)[:_MAX_PROBLEMS])) from None

    def _explain(self, problem: Any) -> str:
        place = tuple(map(str, problem["loc"]))
        text = problem["msg"].removeprefix("Value error, ")
        if problem["type"] == "extra_forbidden":
            close = difflib.get_close_matches(place[-1], _keys_beside(place), n=1)
            text = "No such key. " + (f"Did you mean `{close[0]}`?" if close else "Remove it")
        elif place == ("model_repo",) and problem["input"] is None:
            text = "Give a Hub id or a folder here, or with --model-repo"
        elif problem["type"] == "missing":
            text = f"`{place[-1]}` is missing"
        elif problem["type"] == "model_type":
            text = "This should be a section, with keys indented below it"
        elif problem["type"] == "tuple_type":
            text = 'This should be a list, such as ["one", "two"]'
        origin = self._origin(place)
        if isinstance(origin, Node):
            return origin.say(text)
        return f"{origin}: {text.rstrip('.')}."

    def _origin(self, place: Place) -> Node | str:
        for length in range(len(place), 0, -1):
            if (origin := self._origins.get(place[:length])) is not None:
                return origin if isinstance(origin, str) else _descend(origin, place[length:])
        inside = [origin for at, origin in self._origins.items() if at[: len(place)] == place]
        return inside[-1] if inside and place else self._root or ".".join(place) or "MODEL"


def _descend(node: Node, steps: Place) -> Node:
    for step in steps:
        if node.has(step):
            node = node[step]
        elif isinstance(node.value, list) and step.isdigit():
            node = node.value[int(step)]
    return node


def _keys_beside(place: Place) -> list[str]:
    model: type[BaseModel] = Submission
    for name in place[:-1]:
        annotation = model.model_fields[name].annotation
        kinds = (annotation, *get_args(annotation))
        model = next(k for k in kinds if isinstance(k, type) and issubclass(k, BaseModel))
    return list(model.model_fields)
