"""Tiny random checkpoints, saved by transformers."""

import copy
import functools
import json
from contextlib import contextmanager

from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

from paddock.checkpoints.layout import Source
from paddock.quantize.corpus import calibration_texts
from paddock.quantize.native import quantize
from tests.support.server import SIDE_BY_SIDE

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
VOCABULARY_SIZE = 512
CHATML = (
    "{% for message in messages %}"
    "{{ '<|im_start|>' + message['role'] + '\n' + message['content'] + '<|im_end|>\n' }}"
    "{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\n' }}{% endif %}"
)
SHAPE = {
    "vocab_size": VOCABULARY_SIZE,
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 2048,
    "bos_token_id": 1,
    "eos_token_id": 2,
}


def make_checkpoint(
    folder, architecture="llama", *, dtype="bfloat16", shard_size="1GB", as_published=True, **config
):
    """With `num_labels`, it is a sequence classifier. With `text_config`, it is multimodal."""
    import torch
    import transformers

    transformers.logging.disable_progress_bar()
    torch.manual_seed(0)
    config = copy.deepcopy(config)  # transformers changes what it is given
    if is_multimodal := "text_config" in config:
        config["text_config"] = {**SHAPE, **config["text_config"]}
    task = "ImageTextToText" if is_multimodal else "CausalLM"
    task = "SequenceClassification" if "num_labels" in config else task
    config = transformers.AutoConfig.for_model(
        architecture, **(config if is_multimodal else {**SHAPE, **config})
    )
    model = getattr(transformers, f"AutoModelFor{task}").from_config(config)
    # The default initialisation leaves attention flat, biases 0 and norms 1, which hides faults.
    with torch.no_grad():
        scalars = [each for each in model.named_buffers() if each[0].endswith("layer_scalar")]
        for name, weight in [*model.named_parameters(), *scalars]:
            if weight.ndim > 1 and not name.endswith("bias"):
                weight.normal_(std=1.2 * weight.shape[-1] ** -0.5)
            elif name.endswith("A_log"):
                weight.uniform_(-6, 1)  # some heads remember for hundreds of tokens
            else:  # some families add 1 to a norm's weights
                is_factor = ("norm" in name or "scal" in name) and bool(weight.any())
                weight.normal_(mean=float(is_factor), std=0.2)
    model.to(getattr(torch, dtype)).save_pretrained(
        folder, max_shard_size=shard_size, save_original_format=as_published
    )
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=_train_tokenizer(), eos_token="<|im_end|>", chat_template=CHATML
    ).save_pretrained(folder)
    return folder


@contextmanager
def edit_weights(checkpoint):
    from safetensors.torch import load_file, save_file

    path = checkpoint / "model.safetensors"
    weights = {name: tensor.clone() for name, tensor in load_file(path).items()}
    yield weights
    save_file(weights, path, metadata={"format": "pt"})


@contextmanager
def edit_config(checkpoint):
    path = checkpoint / "config.json"
    config = json.loads(path.read_text())
    yield config
    path.write_text(json.dumps(config))


def make_artifact(checkpoint, out, quantization="q8", **options):
    if SIDE_BY_SIDE:
        options.setdefault("threads", 1)
    source = Source(name=checkpoint.name, revision="test", folder=checkpoint)
    quantize(source, out, quantization, progress=lambda _: None, **options)
    return out


def transformers_logits(checkpoint, rows):
    """In float32, as [row, position, token]."""
    import torch
    import transformers

    is_multimodal = "text_config" in json.loads((checkpoint / "config.json").read_text())
    loader = getattr(
        transformers, f"AutoModelFor{'ImageTextToText' if is_multimodal else 'CausalLM'}"
    )
    model = loader.from_pretrained(checkpoint, dtype=torch.float32)
    with torch.no_grad():
        return [model(torch.tensor([list(row)])).logits[0].numpy() for row in rows]


@functools.cache
def _train_tokenizer():
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=VOCABULARY_SIZE,
        special_tokens=["<|endoftext|>", "<|im_start|>", "<|im_end|>"],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    tokenizer.train_from_iterator(map(str, calibration_texts()), trainer)
    return tokenizer
