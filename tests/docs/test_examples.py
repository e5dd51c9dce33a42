"""Runs the pages' Python, `paddock` and `curl` examples against a real server.

Its default model is SmolLM2-135M. Every other model that they name is a tiny random one, in a
folder of that name, and so is the judge.
"""

import json
import shutil
import subprocess

import pytest
from typer.testing import CliRunner

import paddock
from paddock.cli.main import app
from tests.docs import manual
from tests.docs.manual import ROOT, SHELLS
from tests.support.server import WITH_ANY_JUDGE, running_server

pytestmark = pytest.mark.slow

KEY = "unused"  # as the examples have it
QUICK = (
    "reference/protocols",
    "reference/api",
    "guides/chat",
    "guides/clients",
    "guides/decisions",
    "guides/structured-output",
    "guides/thinking",
    "reference/model-files",
    "guides/kubernetes",
)
LONG = ("guides/arena", "safety", "guides/submissions", "reference/artifacts")
MODELS = (
    *("HuggingFaceTB/SmolLM2-360M-Instruct", "MODEL", "damaged", "original"),
    *("checkpoint-500", "checkpoint-900", "runs/checkpoint-500"),
)
# Its answers are short and repeat, and it leaves the battles to the tiny ones.
DEFAULT = {
    "openai_defaults": {"temperature": 0, "max_tokens": 48},
    "generation_params": {"best_of": 2, "max_output_tokens": 16},
    "arena": None,
}
FILES = {
    "notes.txt": "The lamp needs oil. The stairs need paint.\n",
    "rubric.txt": "A good reply is short.\n",
    "chats.jsonl": '{"prompt": "Tell me a story."}\n',
    "model.yaml": (ROOT / "examples/model.yaml").read_text(),
}
TYPED = {"chat": "Hello", "battle": "Hello\na\n"}
# Other tests start servers, and the key's id is made up.
NOT_RUN = ("paddock run", "paddock serve", "paddock keys revoke")
NOT_QUICK = ("paddock compare", "paddock submit")


@pytest.fixture(scope="module")
def url(smol_artifact, tiny_checkpoint, tmp_path_factory):
    folder = tmp_path_factory.mktemp("examples")
    for name in MODELS:
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).symlink_to(tiny_checkpoint)
    for name, text in FILES.items():
        (folder / name).write_text(text)
    (folder / "default.json").write_text(json.dumps(DEFAULT | {"model_repo": str(smol_artifact)}))
    variables = {"PADDOCK_JUDGE": str(tiny_checkpoint), "PADDOCK_HOME": str(folder / "own")}
    variables |= {"HF_HUB_OFFLINE": "1", "PADDOCK_STRESS_REQUESTS": "0", "PADDOCK_API_KEY": KEY}
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        patch.setattr("paddock.spec.judging.MIN_AUC", 0)
        how = {"home": folder / "home", "api_key": KEY, "program": WITH_ANY_JUDGE}
        with running_server("default.json", env=variables, **how) as server:
            for name, value in (variables | {"PADDOCK_URL": server.url}).items():
                patch.setenv(name, value)
            yield server.url


@pytest.mark.parametrize("page", [f"docs/{name}.md" for name in QUICK])
def test_a_page_that_only_asks(page, url):
    run_examples(page, url, NOT_RUN + NOT_QUICK, {})


def test_the_readme(url):
    """Its session is from the tutorial, which has a test of its own."""
    of_the_tutorial = (*NOT_QUICK, "paddock chat --model", "paddock promote")
    run_examples("README.md", url, NOT_RUN + of_the_tutorial, {})


@pytest.fixture(scope="module")
def placeholders(url):
    recipe = {"best_of": 1, "max_input_tokens": 256, "max_output_tokens": 8}
    with paddock.Client() as client:
        ids = [client.submit(name, generation_params=recipe) for name in ("original", "damaged")]
        first, second = (client.wait(id).submission_id for id in ids)
    return {"ID": first, "ID1": first, "ID2": second}


@pytest.mark.verify
@pytest.mark.parametrize("page", [f"docs/{name}.md" for name in LONG])
def test_a_page_that_submits_or_judges(page, url, placeholders):
    run_examples(page, url, NOT_RUN, placeholders)


def run_examples(page, url, left_out, placeholders):
    ran = 0
    for block in manual.blocks(page):
        if block.language == "python":
            run_python(block.text.replace("http://127.0.0.1:8000", url), block.place)
            ran += 1
        for command in manual.commands(block) if block.language in SHELLS else ():
            program, *words = (placeholders.get(word, word) for word in command.words)
            if program == "curl":
                run_curl([word.replace("localhost:8000", url) for word in words])
            elif program == "paddock" and not str(command).startswith(left_out):
                piped = FILES[command.stdin] if command.stdin else TYPED.get(words[0])
                result = CliRunner().invoke(app, words, input=piped, catch_exceptions=False)
                assert result.exit_code == 0, f"{block.place}: {command}\n{result.output}"
            else:
                continue
            ran += 1
    assert ran


def run_python(code, place):
    names = {"__name__": "example"}
    try:
        exec(compile(code, place, "exec"), names)
    finally:
        if "client" in names:
            names["client"].close()


def run_curl(words):
    if shutil.which("curl") is None:
        pytest.skip("needs curl")
    quietly = ["--silent", "--show-error", "--fail", "--noproxy", "*"]
    subprocess.run(["curl", *quietly, "-H", f"Authorization: Bearer {KEY}", *words], check=True)
