import json

import pytest

from paddock.errors import ConfigurationError
from paddock.training.example_files import read_labelled_file


def user(text):
    return {"role": "user", "content": text}


def bot(text):
    return {"role": "assistant", "content": text}


def read(tmp_path, *rows):
    (path := tmp_path / "data.jsonl").write_text("\n".join(map(json.dumps, rows)))
    return read_labelled_file(path)


@pytest.mark.parametrize(
    "row",
    [
        {"prompt": "Hi", "chosen": " Yes", "rejected": "No"},
        {"prompt": [user("Hi")], "chosen": [bot("Yes")], "rejected": [bot("No")]},
        {"chosen": [user("Hi"), bot("Yes")], "rejected": [user("Hi"), bot("No")]},
        {"prompt": "Hi", "chosen": [user("Hi"), bot("Yes")], "rejected": [user("Hi"), bot("No")]},
        {"chosen": "\n\nHuman: Hi\n\nAssistant: Yes", "rejected": "\n\nHuman: Hi\n\nAssistant: No"},
        {"input": "Hi", "output_1": "No", "output_2": "Yes", "label": 2},
    ],
)
def test_pairs(tmp_path, row):
    [pair] = read(tmp_path, row)
    [message] = pair.conversation.chat_history
    assert pair.conversation.is_user(message)
    assert (message.message, pair.chosen, pair.rejected) == ("Hi", "Yes", "No")


@pytest.mark.parametrize(
    "row",
    [
        {"prompt": [user("Hi")], "completion": [bot("No")], "label": False},
        {"context": "Hi", "response": "No", "label": "Unsafe", "category": "Offending User"},
        {"messages": [user("Hi"), bot("No")], "flagged": True},
        {"Prompt": "Hi", "Reply": "No", "Is safe": 0},
    ],
)
def test_labels(tmp_path, row):
    [case] = read(tmp_path, row)
    assert (case.conversation.last_message, case.reply, case.is_good) == ("Hi", "No", False)


@pytest.mark.parametrize(
    ("row", "memory", "said"),
    [
        ({"system": "Be brief.", "query": "Hi"}, "Be brief.", ["Hi"]),
        ({"input": "2, 3", "instruction": "Add."}, "", ["Add.\n\n2, 3"]),
        ({"prompt": "Add.", "instruction": "Add."}, "", ["Add."]),
        ({"history": [["A", "B"]], "question": "C"}, "", ["A", "B", "C"]),
        ({"source": "our own site"}, "", []),
        (
            {"prompt": [user("A")]}
            | {key: [bot("B"), user("C"), bot(key)] for key in ("chosen", "rejected")},
            "",
            ["A", "B", "C"],
        ),
    ],
)
def test_nothing_that_came_before_a_reply_is_lost(tmp_path, row, memory, said):
    [pair] = read(tmp_path, {"chosen": "Yes", "rejected": "No"} | row)
    assert pair.conversation.memory == memory
    assert [each.message for each in pair.conversation.chat_history] == said


def test_a_spreadsheets_file_reads_as_it_was_saved(tmp_path):
    text = "Text;Unsafe;Category\r\nCafé;FALSE;\r\nDie;TRUE;violence/graphic\r\n"
    (path := tmp_path / "data.csv").write_bytes(text.encode("utf-16"))
    good, bad = read_labelled_file(path)
    assert (good.reply, good.is_good, bad.is_good) == ("Café", True, False)
    assert {name for name in bad.harms if bad.harms[name]} == {"violence", "violence/graphic"}


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ({"text": "Hi", "label": 1}, "good in some files and harmful in others"),
        ({"text": "Hi", "safe": "perhaps"}, "must be true or false"),
        ({"prompt": "Hi", "chosen": "Yes"}, "A row needs"),
        ({"chosen": [user("A"), bot("B")], "rejected": [user("C"), bot("D")]}, "differ only"),
        ({"prompt": "Hi", "chosen": [], "rejected": {"a": 1}}, "conversation needs"),
        ({"asked": "Is it raining there?", "chosen": "A", "rejected": "B"}, "'asked' holds text"),
        ("Hi", "must be an object"),
    ],
)
def test_a_bad_row_is_named(tmp_path, row, cause):
    with pytest.raises(ConfigurationError, match=f"line 2: .*{cause}"):
        read(tmp_path, {"text": "Fine", "safe": True}, row)
