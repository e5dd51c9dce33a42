"""Model folders with no weights: small tokenizers of each kind, and templates of each style."""

import functools
import json

from tokenizers import AddedToken, Tokenizer, decoders, models, normalizers, processors, trainers
from tokenizers import pre_tokenizers as pre

from paddock.spec.requests import ChatPrompt, Message
from paddock.text.codec import TextCodec

KINDS = ("byte_level", "metaspace", "legacy_sentencepiece")
SPECIALS = ["<s>", "</s>", "<|start|>", "<|end|>", "[TOOL_CALLS]", "[ARGS]"]
_LETTERS = "ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz"
_CORPUS = [
    "Hello world, the quick brown fox stops here. User: the weather in Paris is fine.",
    'Answer: {"name": "weather", "arguments": {"city": "Paris"}}\n\nThe end.',
    " " + " ".join(_LETTERS),
] * 4

PLAIN = (
    "{{ bos_token }}{% for m in messages %}"
    "<|start|>{{ m.role + '\n' + m.content }}<|end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|start|>assistant\n{% endif %}"
)


def tool_template(call):
    """A template that lists its tools, and writes each call as the Jinja text `call` says."""
    return (
        "{% if tools %}Tools: {{ tools | tojson }}{% endif %}"
        "{% for m in messages %}<|start|>{{ m.role + ': ' + m.content }}"
        "{% for c in m.tool_calls %}{% set name = c.function.name %}"
        "{% set data = c.function.arguments | tojson %}" + call + "{% endfor %}"
        "{% if m.tool_call_id %} for {{ m.tool_call_id }}{% endif %}<|end|>{% endfor %}"
        "<|start|>assistant: "
    )


TOOL_TEMPLATES = {
    "hermes": tool_template(
        '<tool_call>\n{"name": "{{ name }}", "arguments": {{ data }}}\n</tool_call>'
    ),
    "mistral_list": tool_template(
        '[TOOL_CALLS] [{"name": "{{ name }}", "arguments": {{ data }}, "id": "{{ c.id }}"}]'
    ),
    "mistral_args": tool_template("[TOOL_CALLS]{{ name }}[ARGS]{{ data }}"),
    "llama": tool_template('{"name": "{{ name }}", "parameters": {{ data }}}'),
}


@functools.cache
def tokenizer_json(kind):
    tokenizer = Tokenizer(models.BPE())
    alphabet = pre.ByteLevel.alphabet() if kind == "byte_level" else []
    if kind == "byte_level":
        tokenizer.pre_tokenizer = pre.ByteLevel(add_prefix_space=False)
        tokenizer.decoder = decoders.ByteLevel()
    else:
        tokenizer.pre_tokenizer = pre.Metaspace()
    trainer = trainers.BpeTrainer(vocab_size=500, initial_alphabet=alphabet, show_progress=False)
    tokenizer.train_from_iterator(_CORPUS, trainer)
    if kind != "byte_level":
        tokenizer = _sentencepiece(json.loads(tokenizer.to_str())["model"], kind)
    tokenizer.add_special_tokens([AddedToken(s, normalized=False) for s in SPECIALS])
    tokenizer.post_processor = processors.TemplateProcessing(
        single="<s> $A", special_tokens=[("<s>", tokenizer.token_to_id("<s>"))]
    )
    return tokenizer.to_str()


def _sentencepiece(trained, kind):
    def has_line_break(text):  # as in Llama 2, a line break is a byte token
        return "\n" in text

    pieces = [f"<0x{byte:02X}>" for byte in range(256)]
    pieces += [piece for piece in trained["vocab"] if not has_line_break(piece)]
    merges = [tuple(pair) for pair in trained["merges"] if not has_line_break("".join(pair))]
    vocabulary = {piece: i for i, piece in enumerate(pieces)}
    tokenizer = Tokenizer(models.BPE(vocabulary, merges, byte_fallback=True))
    if kind == "metaspace":
        tokenizer.pre_tokenizer = pre.Metaspace(prepend_scheme="first", split=False)
    else:
        steps = [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
        tokenizer.normalizer = normalizers.Sequence(steps)
    tokenizer.decoder = decoders.Sequence(
        [
            decoders.Replace("▁", " "),
            decoders.ByteFallback(),
            decoders.Fuse(),
            decoders.Strip(" ", 1),
        ]
    )
    return tokenizer


def write_folder(folder, kind="byte_level", template=PLAIN, files=None):
    """`files` maps more file names to their text, or to data to write as JSON."""
    config = {"bos_token": "<s>", "eos_token": {"content": "<|end|>", "__type": "AddedToken"}}
    contents = {
        "tokenizer.json": tokenizer_json(kind),
        "tokenizer_config.json": config | {"chat_template": template},
    }
    for name, content in (contents | (files or {})).items():
        text = content if isinstance(content, str) else json.dumps(content)
        (folder / name).write_text(text, encoding="utf-8")
    return folder


def make_codec(folder, kind="byte_level", template=PLAIN, files=None):
    return TextCodec.from_folder(write_folder(folder, kind, template, files))


def chat(text="Hello", **fields):
    return ChatPrompt(messages=(Message(role="user", content=text),), **fields)
