"""The reference of the commands, from what `--help` shows."""

import enum
import re
import typing
from collections.abc import Iterator

from tools.references.markdown import anchor, prose, table
from tools.surface.commands import Command, Parameter, all_commands, is_argument

_OPENING = """\
# Commands

This page lists every command and option. `paddock COMMAND --help` shows the same, and
`paddock --version` shows the version.

A command exits with status 0 if it succeeds, 1 if it fails, 2 if it is misspelt, and 130 after
Ctrl-C. A server exits with 0 after Ctrl-C. Commands that give a verdict also use 3 and 4.

## Variables and the config file

You can give each option of `run` and `serve` in three ways. The first of these wins:

1. On the command line, as in `--max-queue 64`.
2. In an environment variable, such as `PADDOCK_MAX_QUEUE`. Separate a list with commas.
3. In a TOML file that `--config` or `PADDOCK_CONFIG` names. Its keys may have dashes or
   underscores, and an unknown key is an error.

```toml
model = ["HuggingFaceTB/SmolLM2-1.7B-Instruct"]
host = "0.0.0.0"
api-key-file = "key.txt"  # `home` and the options that name a file start from this file's folder
max-context = 4096
evaluate = true
```

## The commands"""
_FEW = 4  # so many rows are repeated sooner than sending the reader elsewhere

Row = tuple[str, str, str]


def page() -> Iterator[str]:
    commands = {path: c for path, c in all_commands().items() if not hasattr(c, "commands")}
    yield _OPENING
    yield table(
        ("Command", "Does"),
        [
            (f"[`{path}`](#{anchor(path)})", prose(command.help).partition("\n\n")[0])
            for path, command in commands.items()
        ],
    )
    tables: dict[str, list[Row]] = {}
    for path, command in commands.items():
        yield f"### {path}"
        yield prose(command.help)
        yield f"```text\n{_usage(path, command)}\n```"
        yield from _options(path, command, tables)


def _options(path: str, command: Command, earlier: dict[str, list[Row]]) -> Iterator[str]:
    """A long run of options that an earlier command has is only named."""
    panels: dict[str, list[Row]] = {}
    for each in command.params:
        panels.setdefault(each.rich_help_panel or "Option", []).append(_row(each))
    rows = [row for panel in panels.values() for row in panel]
    shared = {other: [row for row in rows if row in its] for other, its in earlier.items()}
    like = max(shared, key=lambda other: len(shared[other]), default="")
    named = shared[like] if like and len(shared[like]) > _FEW else []
    earlier[path] = [row for row in rows if row not in named]
    for panel, own in panels.items():
        yield table((panel, "Default", "Meaning"), [row for row in own if row not in named])
    if named:
        flags = ", ".join(f"`{row[0].strip('`').split()[0].rstrip('`,')}`" for row in named)
        yield f"It takes these options of [`{like}`](#{anchor(like)}): {flags}."


def _usage(path: str, command: Command) -> str:
    words = [path]
    for each in filter(is_argument, command.params):
        word = _metavar(each) + "..." * (each.nargs == -1 and " " not in _metavar(each))
        words.append(word if each.required else f"[{word}]")
    required = (each for each in command.params if each.required and not is_argument(each))
    return " ".join([*words, *(f"{each.opts[0]} {_metavar(each)}" for each in required)])


def _row(parameter: Parameter) -> Row:
    if is_argument(parameter):
        name = f"`{_metavar(parameter)}`"
    else:
        first, *others = parameter.opts + parameter.secondary_opts
        first += "" if parameter.is_flag else f" {_choices(_metavar(parameter))}"
        name = ", ".join(f"`{each}`" for each in (first, *others))
    notes = [parameter.help or ""]
    if parameter.max is not None:
        notes.append(f"From {parameter.min} to {parameter.max:,}.")
    if parameter.envvar:
        notes.append(f"Also `{parameter.envvar}`.")
    return name, _default(parameter), " ".join(notes).strip()


def _choices(metavar: str) -> str:
    """GitHub and MkDocs disagree on how a table's cell escapes a bar."""
    return f"{{{metavar.replace('|', ',')}}}" if "|" in metavar else metavar


def _metavar(parameter: Parameter) -> str:
    kind = parameter.type_descriptor.annotation
    if parameter.metavar:
        return str(parameter.metavar).strip("[].")
    if isinstance(kind, enum.EnumType):
        return "|".join(map(str, kind))
    if typing.get_origin(kind) is typing.Literal:
        return "|".join(typing.get_args(kind))
    if is_argument(parameter):
        return str(parameter.name).upper()
    return {"int": "N", "float": "N", "Path": "FILE"}.get(kind.__name__, "TEXT")


def _default(parameter: Parameter) -> str:
    if parameter.required:
        return "required"
    if isinstance(parameter.show_default, str):
        return re.sub(r"~\S*", r"`\g<0>`", parameter.show_default)
    if parameter.default is None or parameter.default is False:
        return ""
    return "on" if parameter.default is True else str(parameter.default)
