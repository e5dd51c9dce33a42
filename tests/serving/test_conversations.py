import json

import pytest

from paddock.errors import ConfigurationError
from paddock.serving.conversations import (
    battle_conversations,
    builtin_conversations,
    read_conversations,
)

TURNS = ["Café?", "Yes.", "When?", "Now."]


def read(tmp_path, name, content):
    text = content if isinstance(content, str) else json.dumps(content)
    (tmp_path / name).write_bytes(text.replace("\n", "\r\n").encode("utf-8-sig"))
    return read_conversations(tmp_path / name)


def said(conversation):
    return [(conversation.is_user(each), each.message) for each in conversation.chat_history]


def alternating(sender_key, text_key, senders):
    return [{sender_key: senders[index % 2], text_key: text} for index, text in enumerate(TURNS)]


def test_the_built_in_set_is_large_and_varied():
    everything = builtin_conversations()
    assert len({each.chat_history[-1].message for each in everything.values()}) >= 100
    assert all(each.is_user(each.chat_history[-1]) for each in everything.values())
    long = {id_ for id_, each in everything.items() if each.memory and len(each.chat_history) > 10}
    assert {id_.startswith("leading-") for id_ in long} == {True, False}
    assert 50 < len(battle_conversations()) < len(everything) - 30


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("c.jsonl", {"id": 1, "chat_history": alternating("sender", "message", ("User", "Bot"))}),
        ("c.json", [{"messages": alternating("role", "content", ("user", "assistant"))}]),
        ("c.txt", {"conversations": alternating("from", "value", ("human", "gpt"))}),
        ("c.csv", 'n;Full conversation\n1;"Ann: Café?\nBo: Yes.\nAnn: When?\nBo: Now."\n'),
    ],
)
def test_a_conversation_is_read_up_to_the_users_last_turn(tmp_path, name, content):
    [conversation] = read(tmp_path, name, content)
    assert said(conversation) == [(True, "Café?"), (False, "Yes."), (True, "When?")]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("c.txt", "Hello, you\n\nWhy?\n"),
        ("c.jsonl", '{"prompt": "Hello, you"}\n"Why?"\n'),
        ("c.csv", 'Prompt\n"Hello, you"\nWhy?\n'),
        ("c.csv", "Prompt\nHello, you\nWhy?\n"),
        ("c.tsv", "id\tquestion\n1\tHello, you\n2\tWhy?\n"),
    ],
)
def test_a_prompt_alone_is_the_users_message(tmp_path, name, content):
    conversations = read(tmp_path, name, content)
    assert list(map(said, conversations)) == [[(True, "Hello, you")], [(True, "Why?")]]
    assert conversations[0].prompt == ""


@pytest.mark.parametrize(
    ("name", "content", "words"),
    [
        ("c.txt", "\n", "has no conversations"),
        ("c.csv", "a,b\n1,2\n", "no header with a column `prompt`"),
        ("c.jsonl", '"Hi"\n{"title": "x"}', "line 2: A conversation needs"),
        ("c.jsonl", {"messages": [{"role": "narrator", "content": "x"}]}, "line 1: role"),
        ("c.jsonl", {"messages": [{"role": "user"}]}, "last message is empty"),
        ("c.jsonl", {"chat_history": [{"sender": "Bo", "message": "x"}]}, "is from the user"),
    ],
)
def test_a_bad_file_is_refused_with_its_line(tmp_path, name, content, words):
    with pytest.raises(ConfigurationError, match=words):
        read(tmp_path, name, content)


def test_real_transcripts_are_read(shared_dir):
    conversations = read_conversations(shared_dir / "data" / "conversations" / "persona-chat.csv")
    assert len(conversations) > 900
    assert (conversations[0].user_name, conversations[0].bot_name) == ("User 1", "User 2")
