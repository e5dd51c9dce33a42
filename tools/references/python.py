"""The reference of the Python exports."""

import ast
import inspect
import re
import textwrap
from collections.abc import Callable, Iterator
from typing import Any

from pydantic import BaseModel

import paddock
from tools.references.markdown import anchor, prose, table
from tools.surface.python import error_classes, public_methods

_OPENING = """\
# Python

This page lists all that `import paddock` offers, apart from `paddock.__version__`. The package's
other modules and methods are internal, and may change.
[Connecting clients](../guides/clients.md#paddocks-python-client) has a first example."""
_RECORDS = """\
## Records

Records are immutable pydantic models, so each has `model_dump()`. A record inside another may be
given as a `dict`. Their fields are those that travel over HTTP."""
_ERRORS = """\
## Errors

They are in `paddock.errors`, and all derive from `paddock.PaddockError`. Each has a `message`, a
`code`, an HTTP `status`, and the `param` at fault or None. A `BusyError` has `retry_seconds`."""
_LINE_LENGTH = 88


def page() -> Iterator[str]:
    yield _OPENING
    yield "## Client"
    methods = public_methods(paddock.Client)
    yield _code(_signature("Client", methods.pop("__init__")))
    yield prose(paddock.Client.__doc__)
    for name, function in methods.items():
        if not name.startswith("_"):
            yield from _method(name, function)

    yield _RECORDS
    exports = (getattr(paddock, name) for name in paddock.__all__)
    records = [each for each in exports if isinstance(each, type) and issubclass(each, BaseModel)]
    yield ", ".join(f"[`{r.__name__}`](http.md#{anchor(r.__name__)})" for r in records) + "."
    for record in records:
        for name, function in public_methods(record).items():
            yield from _method(f"{record.__name__}.{name}", function)

    yield _ERRORS
    yield table(
        ("Class", "Derives from", "Code", "Status", "Meaning"),
        [
            (
                f"`{e.__name__}`",
                f"`{e.__bases__[0].__name__}`",
                f"`{e.code}`",
                str(e.status),
                prose(e.__doc__),
            )
            for e in error_classes()
        ],
    )


def _method(name: str, function: Callable[..., Any]) -> Iterator[str]:
    yield f"### `{name}`"
    yield _code(_signature(name, function))
    yield prose(function.__doc__)


def _code(text: str) -> str:
    return f"```text\n{text}\n```"


def _signature(name: str, function: Callable[..., Any]) -> str:
    """As it is written, where `inspect` would spell out every module and alias."""
    (definition,) = ast.parse(textwrap.dedent(inspect.getsource(function))).body
    assert isinstance(definition, ast.FunctionDef)
    del definition.args.args[0]
    returns = ast.unparse(definition.returns) if definition.returns else "None"
    arguments, ending = ast.unparse(definition.args), f" -> {returns}" * (returns != "None")
    if len(line := f"{name}({arguments}){ending}") <= _LINE_LENGTH:
        return line
    each = re.split(r", (?=\*|\w+: )", arguments)  # other commas belong to a type
    return "\n    ".join([f"{name}(", *(f"{one}," for one in each)]) + f"\n){ending}"
