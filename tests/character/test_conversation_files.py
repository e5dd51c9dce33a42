import json

import openpyxl
import pytest

from paddock.character.conversation_files import read_conversation_rows, read_conversations
from paddock.errors import ConfigurationError
from paddock.evaluation.builtin import battle_conversations, builtin_conversations

TURNS = ["Café?", "Yes.", "When?", "Now."]


def read(tmp_path, name, content):
    text = content if isinstance(content, str) else json.dumps(content)
    (tmp_path / name).write_bytes(text.replace("\n", "\r\n").encode("utf-8-sig"))
    return read_conversations(tmp_path / name)


def said(conversation):
    return [(conversation.is_user(each), each.message) for each in conversation.chat_history]


def alternating(sender_key, text_key, senders):
    return [{sender_key: senders[index % 2], text_key: text} for index, text in enumerate(TURNS)]


def cell(column, text):
    return f'{column}\n"' + text.replace('"', '""') + '"\n'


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
        ("c.jsonl", {"messages": alternating("role", "content", ("user", "model"))}),
        ("c.jsonl", {"instruction": "When?", "history": [["Café?", "Yes."]], "output": "Now."}),
        ("c.csv", cell("messages", json.dumps(alternating("role", "content", ("user", "bot"))))),
        ("c.csv", cell("conversation", repr(alternating("from", "value", ("human", "gpt"))))),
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
        ("c.csv", "Prompts\nHello, you\nWhy?\n"),
        ("c.csv", '"id, x",prompt,answer\n1,"Hello, you",Hi\n2,Why?,So\n'),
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
        ("c.jsonl", {"messages": [{"role": "user"}]}, "Each turn needs a `role` and"),
        ("c.jsonl", {"messages": [{"role": "user", "content": " "}]}, "last message is empty"),
        ("c.jsonl", {"messages": [{"role": "user", "content": [{"image": "x"}]}]}, "not text"),
        ("c.csv", 'prompt,answer\nHi,"there\nWhy?,So\n', "line 2: A quote"),
        ("c.csv", "prompt,Prompt\nHi,Ho\n", "line 1: Two columns are named `prompt`"),
        ("c.csv", "```csv\nprompt\nHi\n```\n", "line 4: This is a Markdown code fence"),
        ("c.csv", 'conversation\n"User: Hi\nMara: Hello"\n', "line 2: `Mara:` may be"),
        ("c.csv", 'prompt\n"[{""role"": ""user"","\n', "line 2: `prompt` starts as a list"),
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
    assert conversations[0].memory.startswith("I")
    assert conversations[0].prompt.startswith("User 1's persona: I just bought")


@pytest.mark.parametrize(("name", "header"), [("c.csv", "prompt\n"), ("c.txt", "")])
def test_no_prompt_is_taken_for_a_comment_a_header_or_json(tmp_path, name, header):
    prompts = ["{{char}} waves.", "#1 fan", "Prompt?", "# Title", "`ls` fails"]
    conversations = read(tmp_path, name, header + "\n".join(prompts))
    assert [each.chat_history[0].message for each in conversations] == prompts


@pytest.mark.parametrize(
    ("transcript", "turns"),
    [
        ("Bot: Welcome.\nUser: Hi", [(False, "Welcome."), (True, "Hi")]),
        ("Bot: Welcome.\nTom: Hi", [(False, "Welcome."), (True, "Hi")]),
        ("User: Fix this\nNote: be brief", [(True, "Fix this\nNote: be brief")]),
        ("User: Fix\nCaveat: x\nAI: Done", [(True, "Fix\nCaveat: x")]),
    ],
)
def test_a_transcript_keeps_its_roles_and_its_text(tmp_path, transcript, turns):
    assert said(*read(tmp_path, "c.csv", cell("conversation", transcript))) == turns


def test_system_prompts_and_personas_are_kept(tmp_path):
    [alpaca] = read(tmp_path, "c.jsonl", {"system": "Be terse.", "instruction": "Hi"})
    table = 'user 1 personas,user 2 personas,conversation\nI ski.,I row.,"User 1: Hi\nUser 2: Ho"'
    [chat] = read(tmp_path, "c.csv", table)
    assert (alpaca.memory, chat.memory) == ("Be terse.", "I row.")
    assert chat.prompt == "User 1's persona: I ski."


def test_a_fine_tuning_file_with_text_parts_and_a_tool_call_is_read_whole(tmp_path):
    messages = [
        {"role": "user", "content": [{"type": "text", "text": "Weather?"}]},
        {"role": "assistant", "tool_calls": [{"function": {"name": "look"}}]},
        {"role": "tool", "content": "Rain"},
        {"role": "user", "content": "And then?"},
    ]
    asked, call, result, last = said(*read(tmp_path, "c.jsonl", {"messages": messages}))
    assert (asked, last) == ((True, "Weather?"), (True, "And then?"))
    assert ("look" in call[1], result) == (True, (False, "[Tool result: Rain]"))


def test_a_workbook_is_read_unless_it_has_several_sheets(tmp_path):
    book, path = openpyxl.Workbook(), tmp_path / "c.xlsx"
    for row in (["My prompts"], [], ["id", "Prompt"], [1, 'Say "hi",\nplease'], [2, 42]):
        book.active.append(row)
    spare = book.create_sheet("Spare")
    book.save(path)
    assert [said(each) for each in read_conversations(path)] == [
        [(True, 'Say "hi",\nplease')],
        [(True, "42")],
    ]
    spare.append(["prompt"])
    book.save(path)
    with pytest.raises(ConfigurationError, match="several sheets: 'Sheet', 'Spare'"):
        read_conversations(path)


def test_a_row_with_no_conversation_is_left_out_and_named(tmp_path):
    (path := tmp_path / "c.csv").write_text("prompt,answer\nHi,Yes\n,No\n")
    notes = []
    assert len(read_conversations(path, notes.append)) == 1
    assert notes == [f"{path}: Left out 1 row with no conversation, the first on line 3."]


def test_the_answer_to_the_last_message_is_kept_beside_it(tmp_path):
    turns = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hello"}]
    rows = [{"messages": turns}, {"instruction": "Add 1 and 2.", "output": 3}, {"prompt": "Hi"}]
    (tmp_path / "c.jsonl").write_text("\n".join(map(json.dumps, rows)))
    assert [each.answer for each in read_conversation_rows(tmp_path / "c.jsonl")] == [
        "Hello",
        "3",
        "",
    ]
