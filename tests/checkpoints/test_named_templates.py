"""A second chat template, for tools, which transformers saves in a folder of its own."""

import shutil
from contextlib import closing

import pytest
import transformers

from paddock.checkpoints.convert import text_of
from paddock.checkpoints.download import fetch
from paddock.spec.model_folders import files_to_serve
from paddock.spec.requests import ChatPrompt, Message, Tool
from paddock.text.codec import TextCodec
from paddock.text.files import TextFiles
from tests.support.adapters import save_adapter
from tests.support.backends import build_artifact
from tests.support.hub import MODEL, StandInHub
from tests.text.folders import TOOL_TEMPLATES

pytestmark = pytest.mark.slow

TURNS = "{% for message in messages %}{{ message.role }}: {{ message.content }}\n{% endfor %}"
TEMPLATES = {"default": TURNS, "tool_use": TOOL_TEMPLATES["llama"]}


def save_tokenizer(checkpoint, folder, template):
    tokenizer = transformers.AutoTokenizer.from_pretrained(checkpoint)
    tokenizer.chat_template = template
    tokenizer.save_pretrained(folder)


@pytest.fixture
def model(tiny_checkpoint, tmp_path):
    folder = shutil.copytree(tiny_checkpoint, tmp_path / "run" / "checkpoint-1")
    save_tokenizer(tiny_checkpoint, folder, TEMPLATES)
    return folder


@pytest.mark.parametrize("origin", ["folder", "run", "upload", "hub"])
def test_it_reaches_the_artifact(model, tmp_path, monkeypatch, request, origin):
    if origin == "run":
        for path in [*model.glob("tokenizer*"), *model.glob("*chat_template*")]:
            path.rename(model.parent / path.name)
    elif origin == "upload":
        files, model = files_to_serve(model), tmp_path / "upload"
        model.mkdir()
        for name, path in files.items():
            shutil.copy(path, model / name)
    elif origin == "hub":
        request.addfinalizer((hub := StandInHub()).stop)
        paths = (path for path in model.rglob("*") if path.is_file())
        hub.publish({path.relative_to(model).as_posix(): path.read_bytes() for path in paths})
        hub.stand_in(monkeypatch, tmp_path / "cache")
        model = MODEL
    artifact = build_artifact(model, tmp_path / "out")
    assert TextFiles(artifact).chat_templates() == TEMPLATES
    prompt = ChatPrompt(messages=[Message(role="user", content="Hi")], tools=[Tool(name="wait")])
    with closing(TextCodec.from_folder(artifact)) as codec:
        assert codec.template.render(prompt).startswith("Tools: ")


def test_it_counts_in_a_folders_revision(model):
    before = fetch(str(model)).revision
    (model / "additional_chat_templates" / "tool_use.jinja").write_text(TURNS)
    assert fetch(str(model)).revision != before


@pytest.mark.parametrize("own", [None, {"default": "own"}, {"default": "own", "tool_use": "tools"}])
def test_an_adapters_templates_replace_all_of_its_bases(model, tmp_path, own):
    save_adapter(model, adapter := tmp_path / "adapter")
    if own:
        save_tokenizer(model, adapter, own)
    with text_of(fetch(str(adapter)), tmp_path / "out") as folder:
        assert TextFiles(folder).chat_templates() == (own or TEMPLATES)
