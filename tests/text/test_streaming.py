"""The detokenizer, the stop scanner and the splicing encoder, each against its plain equivalent."""

import functools

import pytest
import tokenizers
from hypothesis import given, settings
from hypothesis import strategies as st

from paddock.text.detokenizer import Detokenizer
from paddock.text.splice import SplicingEncoder
from paddock.text.stops import StopScanner, StopStrings
from paddock.text.tokenizer import Tokenizer
from tests.text.folders import KINDS, tokenizer_json

seeded = settings(derandomize=True, deadline=None, database=None, max_examples=150)
PIECES = ["Hello", " world", " ", "\n", "the", "é", "世界", "🙂", "\x00", "12", ".", "w", "orld"]
texts = st.lists(st.sampled_from(PIECES), max_size=12).map("".join)


@functools.cache
def load(kind):
    return Tokenizer(tokenizer_json(kind))


@pytest.mark.parametrize("kind", KINDS)
@seeded
@given(text=texts, split=st.integers(0, 12))
def test_prompt_plus_completion_is_the_decoding_of_all_ids(kind, text, split):
    tokenizer = load(kind)
    ids = tokenizer.encode(text)
    prompt = map(Detokenizer(tokenizer).push, ids[:split])
    completion = map(Detokenizer(tokenizer, after=ids[:split]).push, ids[split:])
    decoded = "".join([*prompt, *completion])
    assert decoded == tokenizers.Tokenizer.from_str(tokenizer_json(kind)).decode(ids)
    assert "\ufffd" not in decoded


@pytest.mark.parametrize("kind", KINDS)
def test_token_bytes_are_the_raw_bytes(kind):
    tokenizer = load(kind)
    assert [tokenizer.token_bytes(i) for i in tokenizer.encode("🙂")][-4:] == [
        bytes([byte]) for byte in "🙂".encode()
    ]


@seeded
@given(
    pieces=st.lists(st.text("ab.", max_size=3), max_size=10),
    stops=st.lists(st.text("ab.", min_size=1, max_size=4), max_size=3),
)
def test_the_scanner_passes_exactly_the_text_before_a_stop(pieces, stops):
    scanner, seen, passed = StopScanner(StopStrings(stops)), "", ""
    for piece in pieces:
        seen += piece
        passed += scanner.feed(piece)
        if places := [seen.index(stop) for stop in stops if stop in seen]:
            assert passed == seen[: min(places)]
            assert passed + scanner.matched + scanner.rest == seen
            return
        held = seen.removeprefix(passed)
        assert not held or any(stop.startswith(held) for stop in stops)
    assert scanner.matched is None
    assert passed + scanner.flush() == seen


@pytest.mark.parametrize(
    ("stop", "text", "stopped"),
    [
        ("<x>", "ab", True),
        ("b<x>c", "a", True),
        ("bc", "a", True),
        ("b<x>z", "abcd", False),
        ("d<x>", "abcd", False),
    ],
)
def test_a_hidden_token_can_match_but_is_never_output(stop, text, stopped):
    scanner = StopScanner(StopStrings([stop]))
    passed = scanner.feed("ab") + scanner.feed_hidden("<x>")
    if scanner.matched is None:
        passed += scanner.feed("cd")
    assert (passed + scanner.flush(), scanner.matched is not None) == (text, stopped)


@pytest.mark.parametrize("kind", KINDS)
@seeded
@given(unit=texts, joint=texts, one=texts, other=texts)
def test_splicing_gives_the_ids_of_the_whole_text(kind, unit, joint, one, other):
    tokenizer, shared = load(kind), unit * 70 + joint
    encoder = SplicingEncoder(tokenizer, shared + one, tokenizer.encode(shared + one))
    assert encoder.encode(shared + other) == tokenizer.encode(shared + other)


@pytest.mark.parametrize("kind", KINDS)
def test_splicing_does_not_read_the_shared_text_again(kind):
    tokenizer, shared = Tokenizer(tokenizer_json(kind)), "Hello world. " * 1000
    encoder = SplicingEncoder(tokenizer, shared + "One?", tokenizer.encode(shared + "One?"))
    read, encode = [], tokenizer.encode
    tokenizer.encode = lambda text: read.append(len(text)) or encode(text)
    assert encoder.encode(shared + "Two?") == encode(shared + "Two?")
    assert sum(read) < 1000
