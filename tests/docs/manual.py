"""The Markdown pages, taken apart into headings, links, code spans and examples."""

import re
import shlex
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from markdown_it import MarkdownIt

ROOT = Path(__file__).parents[2]
PAGES = sorted(
    path.relative_to(ROOT).as_posix() for path in (*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md"))
)
SHELLS = ("sh", "console")
_SEPARATORS = {"|", "||", "&", "&&", ";", "(", ")"}


@dataclass(frozen=True)
class Block:
    language: str
    text: str
    place: str  # such as docs/guides/chat.md:7


@dataclass(frozen=True)
class Command:
    words: tuple[str, ...]
    stdin: str | None  # the file that it is redirected from

    def __str__(self):
        return " ".join(self.words)


@cache
def _tokens(page):
    return MarkdownIt().enable("table").parse((ROOT / page).read_text(encoding="utf-8"))


def inline(page, *kinds):
    return [each for t in _tokens(page) for each in t.children or () if each.type in kinds]


def headings(page):
    tokens = _tokens(page)
    return [
        "".join(part.content for part in tokens[index + 1].children)
        for index, token in enumerate(tokens)
        if token.type == "heading_open"
    ]


def blocks(page):
    fences = (token for token in _tokens(page) if token.type == "fence")
    return [Block(each.info, each.content, f"{page}:{each.map[0] + 1}") for each in fences]


def script(block):
    """In a `console` block, what is typed follows a `$`, and the rest is output."""
    if block.language != "console":
        return block.text
    return "".join(re.findall(r"(?m)^\$ ((?:.*\\\n)*.*\n)", block.text))


def commands(block):
    """Each simple command, without its variables and redirections."""
    pending = ""
    for line in script(block).replace("\\\n", " ").splitlines(keepends=True):
        lexer = shlex.shlex(pending := pending + line, posix=True, punctuation_chars=True)
        lexer.whitespace_split = True
        try:
            tokens = list(lexer)
        except ValueError:  # a quotation goes on
            continue
        pending = ""
        yield from _simple_commands(tokens)


def _simple_commands(tokens):
    words, stdin, tokens = [], None, iter([*tokens, ";"])
    for token in tokens:
        if token in _SEPARATORS:
            if words:
                yield Command((words[0].removeprefix(".venv/bin/"), *words[1:]), stdin)
            words, stdin = [], None
        elif token in ("<", ">", ">>"):
            file = next(tokens)
            stdin = file if token == "<" else stdin
        elif words or not re.match(r"\w+=", token):
            words.append(token)
