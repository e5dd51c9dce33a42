"""All that the pages name exists, and every example in them parses."""

import ast
import json
import re
import subprocess
import tomllib
from contextlib import suppress
from functools import cache
from importlib.util import find_spec

import pytest
import typer
from ruamel.yaml import YAML

from paddock.model_files.reader import read_model_file
from paddock.settings import Settings, load_settings
from paddock.spec.submission import Submission
from tests.docs import manual
from tests.docs.manual import PAGES, ROOT, SHELLS
from tools.references.markdown import anchor
from tools.references.pages import generated_files
from tools.surface.commands import all_commands
from tools.surface.routes import openapi, operations

COMMANDS = all_commands()
OTHER_PROGRAMS_FLAGS = {"--build-arg"}
OUR_CODE = ("src/**/*.py", "benchmarks/**/*.py", "tests/conftest.py", "tests/releases/freeze.py")

MANUAL = {page.removeprefix("docs/") for page in PAGES if page.startswith("docs/")}

each_page = pytest.mark.parametrize("page", PAGES)


def test_the_generated_files_are_current():
    stale = [
        path
        for path, text in generated_files().items()
        if (ROOT / path).read_text(encoding="utf-8") != text
    ]
    assert not stale, "Run: make references"


@each_page
def test_links_lead_somewhere(page):
    broken = []
    for link in manual.inline(page, "link_open", "image"):
        path, _, heading = (link.attrGet("href") or link.attrGet("src")).partition("#")
        if "://" in path:
            continue
        target = ((ROOT / page).parent / path).resolve() if path else ROOT / page
        if not target.exists() or (heading and heading not in map(anchor, manual.headings(target))):
            broken.append(f"{path}#{heading}")
    assert broken == []


def test_the_readme_leads_to_the_index_which_leads_to_every_page():
    assert {"docs/index.md", "docs/tutorial.md"} <= set(links_of("README.md"))
    assert MANUAL - {"index.md"} <= set(links_of("docs/index.md"))


def test_the_sites_navigation_has_every_page_once():
    listed = re.findall(r"(?m) (\S+\.md)$", (ROOT / "mkdocs.yml").read_text())
    assert sorted(listed) == sorted(MANUAL)


@pytest.mark.parametrize("page", sorted(MANUAL))
def test_the_manual_links_to_no_file_that_its_site_would_lack(page):
    docs = ROOT / "docs"
    targets = (((docs / page).parent / link).resolve() for link in links_of(f"docs/{page}"))
    assert [each for each in targets if not each.is_relative_to(docs.resolve())] == []


def test_the_readmes_session_is_from_the_tutorial():
    """Which test_tutorial.py runs."""
    [session] = [each for each in manual.blocks("README.md") if each.language == "console"]
    tutorial = (ROOT / "docs/tutorial.md").read_text().splitlines()
    assert [line for line in session.text.splitlines() if line not in tutorial] == []


def links_of(page):
    return [link.attrGet("href") for link in manual.inline(page, "link_open")]


@each_page
def test_the_commands_flags_variables_and_routes_in_the_text_exist(page):
    unknown = []
    for span in (each.content for each in manual.inline(page, "code_inline")):
        flags = set(re.findall(r"(?<![\w-])--[a-z][\w-]*", span))
        if re.match(r"paddock (?!openvino)[a-z]", span):  # that is a list of engines
            command, _ = find_command(span.split())
            is_known = command is not COMMANDS["paddock"] and flags <= flags_of(command)
        elif span.startswith("--"):
            is_known = flags <= known_words()
        elif route := re.match(r"(GET|POST|DELETE) (/[^\s?]*)", span):
            is_known = is_route(*route.groups())
        else:
            is_known = set(re.findall(r"\bPADDOCK_[A-Z_]*[A-Z]\b", span)) <= known_words()
        unknown += [span] * (not is_known)
    assert unknown == []


@pytest.mark.parametrize(
    "block", [block for page in PAGES for block in manual.blocks(page)], ids=lambda b: b.place
)
def test_an_example_parses(block, tmp_path):
    (file := tmp_path / f"example.{block.language}").write_text(block.text, encoding="utf-8")
    if block.language in SHELLS:
        subprocess.run(["bash", "-n"], input=manual.script(block), text=True, check=True)
        for command in manual.commands(block):
            check_command(*command.words)
    elif block.language == "python":
        ast.parse(block.text)
    elif block.language == "toml":
        load_settings({}, file)
    elif block.language == "yaml":
        if "model_repo" in YAML(typ="safe").load(block.text):
            assert not read_model_file(file).warnings
    elif block.language == "json":
        if "model_repo" in (fields := json.loads(block.text)):
            Submission.parse(fields)
    else:
        assert block.language in ("text", "ini"), "Name the block's language"


@pytest.mark.parametrize(
    "line",
    [
        "paddock lisp",
        "paddock list --everything",
        "paddock promote production",
        "paddock serve --quantization q3",
        "make tests",
        "pip install .[tpu]",
        "python -m benchmarks.absent",
        "curl localhost:8000/decide",
    ],
)
def test_a_wrong_command_would_be_noticed(line):
    with pytest.raises(Exception):  # noqa: B017, PT011 (each check fails in its own way)
        check_command(*line.split())


def check_command(program, *words):
    if program == "paddock":
        command, rest = find_command([program, *words])
        with suppress(typer.Exit):  # as --help does
            assert not hasattr(command, "commands") or rest[0].startswith("-")
            flags = command.make_context(program, list(rest)).params
            if command.name in ("run", "serve"):
                load_settings({k: v for k, v in flags.items() if k in Settings.model_fields})
    elif program == "make":
        targets = re.findall(r"(?m)^([a-z-]+):", (ROOT / "Makefile").read_text())
        assert {word for word in words if "=" not in word} <= set(targets)
    elif program == "pip":
        project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
        for extras in re.findall(r"\[(.*?)\]", " ".join(words)):
            assert set(extras.split(",")) <= project["optional-dependencies"].keys()
    elif program == "python" and words[0] == "-m" and words[1].startswith(("benchmarks", "tools")):
        assert find_spec(words[1])
    elif program == "curl":
        for path in re.findall(r":8000(/[^\s?]*)", " ".join(words)):
            assert is_route("POST" if {"-d", "--json", "POST"} & set(words) else "GET", path)


def find_command(words):
    """The longest run of words that is a command, and the words after it."""
    length = max(n for n in range(1, 4) if " ".join(words[:n]) in COMMANDS)
    return COMMANDS[" ".join(words[:length])], words[length:]


def flags_of(command):
    return {"--help"} | {n for each in command.params for n in (*each.opts, *each.secondary_opts)}


@cache
def known_words():
    """Ours, and those that our code spells out, such as vLLM's flags and the benchmarks'."""
    words = {flag for command in COMMANDS.values() for flag in flags_of(command)}
    words |= {f"PADDOCK_{name.upper()}" for name in Settings.model_fields}
    for path in (path for pattern in OUR_CODE for path in ROOT.glob(pattern)):
        words |= set(re.findall(r'"(--[\w-]+|PADDOCK_\w+)["=]', path.read_text("utf-8")))
    return words | OTHER_PROGRAMS_FLAGS


@cache
def routes():
    names = [name for name, _ in operations(openapi())] + ["GET /openapi.json"]
    return [re.compile(re.sub(r"\{\w+\}", "[^/]+", name)) for name in names]


def is_route(method, path):
    return any(route.fullmatch(f"{method} {path}") for route in routes())


def test_the_architecture_names_real_files_and_the_layers_in_their_order():
    text = (ROOT / "docs/explanations/architecture.md").read_text()
    paths = re.findall(r"`([\w/]+\.py)`", text)
    places = (ROOT, ROOT / "src" / "paddock")
    assert [each for each in paths if not any((place / each).is_file() for place in places)] == []
    layout = text.partition("## Layout")[2].partition("\n## ")[0]
    listed = re.findall(r"`(\w+)`", "".join(re.findall(r"(?m)^\| (`[^|]+)\|", layout)))
    [contract] = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["importlinter"][
        "contracts"
    ]
    assert listed == contract["layers"][::-1]
