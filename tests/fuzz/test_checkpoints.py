"""A stranger's checkpoint is either refused with a cause, or gives an artifact that is sound."""

import json
import shutil

import pytest

from paddock.checkpoints import pretrained
from paddock.checkpoints.download import fetch
from paddock.checkpoints.layout import INDEX_FILE
from paddock.errors import CheckpointError, FidelityError, NumericalError
from paddock.quantize.build import build, check_ready_made
from paddock.spec.quantization import BuildOptions
from tests.fuzz.properties import chances, holds, with_examples
from tests.fuzz.spoiling import places, spoil
from tests.support.checkpoints import make_checkpoint


@pytest.fixture(scope="module")
def sharded(tmp_path_factory):
    rope = {"rope_type": "yarn", "factor": 2.0, "rope_theta": 1e4, "beta_fast": 32.0}
    rope |= {"original_max_position_embeddings": 1024}
    folder = tmp_path_factory.mktemp("sharded")
    return make_checkpoint(folder, shard_size="100KB", num_hidden_layers=1, rope_parameters=rope)


def prepare(folder):
    source = fetch(str(folder), progress=lambda _: None)
    build(source, out := folder.with_name("out"), BuildOptions(threads=1), lambda _: None)
    return out


def refused_or_built(folder):
    try:
        out = prepare(folder)
    except (CheckpointError, FidelityError, NumericalError):
        return
    check_ready_made(out)


def spoil_header(path, chance):
    data = path.read_bytes()
    end = 8 + int.from_bytes(data[:8], "little")
    header = json.loads(data[8:end])
    text = json.dumps(spoil(header, chance.choice(places(header)), chance)).encode()
    path.write_bytes(len(text).to_bytes(8, "little") + text + data[end:])


@with_examples(15, 500)
def test_any_value_of_the_config_the_index_or_a_header(sharded, tmp_path, examples):
    @holds(examples, chances)
    def _(chance):
        folder = shutil.copytree(sharded, tmp_path / "copy", dirs_exist_ok=True)
        shard = chance.choice(sorted(folder.glob("*.safetensors")))
        path = folder / chance.choice(["config.json", "config.json", INDEX_FILE, shard])
        if path == shard:
            spoil_header(path, chance)
        else:
            document = json.loads(path.read_bytes())
            path.write_text(json.dumps(spoil(document, chance.choice(places(document)), chance)))
        refused_or_built(folder)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"num_hidden_layers": 10**9}, "num_hidden_layers is past the limit of 4,096"),
        ({"text_config": {"num_local_experts": 1e9}}, "num_local_experts is past the limit"),
        ({"head_dim": 10**12}, "head_dim is past the limit"),
        ({"num_labels": 10**9}, "num_labels is past the limit"),
        ({"attn_implementation": "someone/kernel"}, "kept elsewhere"),
        ({"transformers_weights": "../other.safetensors"}, "kept elsewhere"),
    ],
)
def test_a_config_that_would_exhaust_the_machine_or_fetch_code(sharded, tmp_path, changes, message):
    path = shutil.copytree(sharded, tmp_path / "copy") / "config.json"
    path.write_text(json.dumps(json.loads(path.read_bytes()) | changes))
    with pytest.raises(CheckpointError, match=message):
        prepare(path.parent)


def test_a_token_id_past_the_embeddings(sharded, tmp_path):
    path = shutil.copytree(sharded, tmp_path / "copy") / "tokenizer.json"
    tokenizer = json.loads(path.read_bytes())
    tokenizer["model"]["vocab"]["e"] = 2**31
    path.write_text(json.dumps(tokenizer))
    with pytest.raises(CheckpointError, match="the model has embeddings for 512"):
        prepare(path.parent)


def test_a_template_that_loops_for_ever(sharded, own_template_processes, tmp_path, monkeypatch):
    monkeypatch.setattr("paddock.text.renderer.CPU_SECONDS", 0.2)
    folder = shutil.copytree(sharded, tmp_path / "copy")
    (folder / "chat_template.jinja").write_text(
        "{% for _ in range(99999) %}" * 2 + "{% endfor %}" * 2
    )
    with pytest.raises(CheckpointError, match="chat template failed: it ran for more than"):
        prepare(folder)


def test_transformers_too_names_a_tensor_of_the_wrong_shape(sharded):
    config = json.loads((sharded / "config.json").read_bytes()) | {"intermediate_size": 256}
    with pytest.raises(CheckpointError, match=r"down_proj.weight has the shape \[64, 128\]"):
        pretrained.load(sharded, config)
