"""For each row of docs/reference/limits.md, the code's own figure and an input that is past it."""

import io
import json
import os
import shutil
import tarfile
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from paddock import row_files, settings
from paddock.access import keys, sessions, usage
from paddock.aliases.aliases import MAX_ALIASES
from paddock.arena import battles, ratings, vote_file
from paddock.artifacts import bucket, manifest
from paddock.backends import decisions as decision_prompts
from paddock.backends import limits
from paddock.backends.heads import head
from paddock.character import cards
from paddock.character import conversation_files as conversations
from paddock.checkpoints import download, hub, layout, sentence_modules
from paddock.cli import compare, console
from paddock.db import submissions
from paddock.decisions import cases
from paddock.evaluation import routes as moderations
from paddock.evaluation.builtin import SAFETY_JUDGE_FOLDER
from paddock.http import server
from paddock.http.server import HttpLimits
from paddock.model_files import document, reader
from paddock.protocols.openai import chat_request, parameters
from paddock.protocols.responses import store as response_store
from paddock.replica import wire
from paddock.retrieval import bodies as retrieval
from paddock.spec import arena, base, character, heads, model_folders, requests, service, templates
from paddock.spec.aliases import MAX_OWNERS
from paddock.spec.decisions import MAX_OPTIONS
from paddock.spec.keys import KeyGrant
from paddock.spec.records import MAX_PAGE_SIZE
from paddock.spec.sampling import MAX_BREAKERS
from paddock.spec.submission import MAX_BLEND_MEMBERS
from paddock.submissions import records, stress_check
from paddock.text import checks, files, renderer, rules, schemas
from paddock.training import example_files
from paddock.turns import book as turns
from paddock.user_files import decode_text
from tests.support.scripted_front import CHAT, DECIDE, QUESTION

CONTEXT = 2048
API, DEFAULTS, GRANT = HttpLimits(), settings.Settings(), KeyGrant(user="someone")


class Request(NamedTuple):
    """`make` takes one more than the limit, and gives the path and the body."""

    limit: int | None  # None: the context
    make: Callable
    also: tuple = ()  # the row's other figures


class File(NamedTuple):
    """`make` takes one more than the limit, and gives the file's text or its size."""

    limit: int
    read: Callable
    make: Callable = int
    name: str = "file"


class ShownBy(NamedTuple):
    """It takes time or state to pass this one, so it has a test of its own."""

    test: str
    figures: tuple = ()


def read_head(path):
    shutil.copy(SAFETY_JUDGE_FOLDER / model_folders.HEAD_CARD_FILE, path.parent)
    return head.Head.read(path.parent)


def chat(**fields):
    return "/v1/chat/completions", CHAT | {"max_tokens": 1} | fields


def complete(**fields):
    return "/v1/completions", {"prompt": "Hi"} | fields


def schema(**keywords):
    return chat(response_format={"type": "json_schema", "json_schema": {"schema": keywords}})


def tools(*names):
    return chat(tools=[{"function": {"name": name}} for name in names])


def talk(model="default", **fields):
    return f"/models/{model}/chat", fields


def card(**fields):
    return talk(card={"name": "Mara"} | fields)


def lines(count):
    return [{"sender": "user", "message": str(number)} for number in range(count)]


def submit(**fields):
    return "/models/submit", {"model_repo": "a/b"} | fields


def question(options, description=None):
    return QUESTION | {
        "options": [{"id": str(n), "description": description} for n in range(options)]
    }


def shared(*decisions, **fields):
    return "/decide/shared", {"state": "It is.", "decisions": decisions} | fields


def evaluate(**fields):
    return "/models/default/evaluate", fields


def embed(given):
    return "/v1/embeddings", {"input": given}


def rerank(**fields):
    return "/v1/rerank", {"query": "a", "documents": ["a"]} | fields


def numbered(count, value):
    return {str(number): value for number in range(count)}


def archive(count):
    with tarfile.open(fileobj=(data := io.BytesIO()), mode="w") as tar:
        for number in range(count):
            tar.addfile(tarfile.TarInfo(f"{number}.json"))
    return "/uploads", data.getvalue()


def references(depth):
    count = depth // 2 + 1  # each stands two levels down
    targets = [{"$ref": f"#/$defs/{number}"} for number in range(count)]
    return schema(anyOf=targets, **{"$defs": numbered(count, {})})


def read_config(path):
    settings.load_settings({}, path)


def check_config(path):
    layout.check_config(files.read_object(path))


def config_with(key):
    return lambda count: json.dumps({key: count})


def aliased(values):
    return f"a: &a [{'0,' * 999}]\nb: [{'*a,' * (values // 1000 + 1)}]"


def read_piped(path):
    with path.open("rb") as file:
        data = os.read(file.fileno(), console.MAX_INPUT_BYTES + 1)
    decode_text(data, what="piped input", max_bytes=console.MAX_INPUT_BYTES)


model_file = partial(File, read=reader.read_model_file, name="model.yaml")
_STORED_RESPONSES = "test_stored_responses_expire_and_a_users_oldest_make_room"

CASES = {
    "A JSON body, as sent and after decompression": Request(
        API.max_body_bytes, lambda n: ("/decide", b" " * n)
    ),
    "The bodies of all requests in progress": ShownBy(
        "test_bodies_in_progress_share_a_budget", (API.max_held_body_bytes,)
    ),
    "Unfinished headers": ShownBy("test_endless_headers_are_refused", (server.MAX_HEADER_BYTES,)),
    "Levels of JSON": Request(base.MAX_DEPTH, lambda n: ("/decide", b"[" * n + b"0" + b"]" * n)),
    "Values in a body": Request(base.MAX_VALUES, lambda n: ("/decide", [0] * n)),
    "Keys in one object": Request(base.MAX_KEYS, lambda n: ("/decide", numbered(n, 0))),
    "A client that stops sending or reading": ShownBy(
        "test_a_client_that_sends_a_byte_now_and_then_is_dropped",
        (API.stall_seconds, server.MIN_BYTES_PER_SECOND),
    ),
    "An idle connection": ShownBy("test_an_idle_connection_is_closed", (server.IDLE_SECONDS,)),
    "Requests running or waiting, for each replica": ShownBy(
        "test_a_full_queue_gives_429_and_health_still_answers", (DEFAULTS.max_queue,)
    ),
    "Rows in a page of submissions or of the leaderboard": Request(
        MAX_PAGE_SIZE, lambda n: (f"/models/summaries?limit={n}", None)
    ),
    "A prompt and its completion": Request(None, lambda n: complete(prompt=[5] * n)),
    "Text that is tokenized at all": Request(
        limits.CHARACTERS_ALWAYS_COUNTED,
        lambda n: complete(prompt="a" * n),
        also=(limits.CHARACTERS_PER_CONTEXT_TOKEN,),
    ),
    "Messages": Request(chat_request.MAX_MESSAGES, lambda n: chat(messages=CHAT["messages"] * n)),
    "Content parts and tool calls in them": Request(
        chat_request.MAX_PARTS,
        lambda n: chat(messages=[{"role": "user", "content": [{"type": "text", "text": "a"}] * n}]),
    ),
    "Choices for a prompt (`n`)": Request(requests.MAX_CANDIDATES, lambda n: chat(n=n)),
    "Prompts times `n`": Request(
        parameters.MAX_CHOICES, lambda n: complete(prompt=["a"] * (n // 3), n=3)
    ),
    "Stop strings": Request(limits.MAX_STOP_STRINGS, lambda n: chat(stop=list(numbered(n, 0)))),
    "Characters in a stop string": Request(
        limits.MAX_STOP_CHARACTERS, lambda n: chat(stop="a" * n)
    ),
    "Entries in `logit_bias`": Request(
        parameters.MAX_LOGIT_BIASES, lambda n: chat(logit_bias=numbered(n, 1))
    ),
    "Alternatives for each token": Request(
        requests.MAX_TOP_LOGPROBS, lambda n: complete(logprobs=n)
    ),
    "Logprobs that a plain response could hold, or an echoed prompt, with alternatives": Request(
        limits.MAX_LOGPROBS, lambda n: complete(logprobs=19, n=50, max_tokens=n // 1000 + 1)
    ),
    "One rendering of a chat template": ShownBy(
        "test_a_failing_template_gives_its_cause_and_harms_no_other",
        (
            *(renderer.CPU_SECONDS, renderer.MEMORY_BYTES),
            *(renderer.OUTPUT_CHARACTERS, renderer.OUTPUT_GROWTH),
        ),
    ),
    "Texts to embed": Request(retrieval.MAX_TEXTS, lambda n: embed(["a"] * n)),
    "Documents to rerank": Request(retrieval.MAX_TEXTS, lambda n: rerank(documents=["a"] * n)),
    "Characters in such a text or document": Request(
        retrieval.MAX_TEXT_CHARACTERS, lambda n: embed("a" * n)
    ),
    "Characters in a query": Request(
        retrieval.MAX_QUERY_CHARACTERS, lambda n: rerank(query="a" * n)
    ),
    "Tokens in a text, or in a query and a document": ShownBy(
        "test_a_long_text_is_cut_and_listed_or_else_refused"
    ),
    "Modules of a sentence-transformers model": ShownBy(
        "test_a_setting_that_is_not_applied_is_refused_by_name", (sentence_modules.MAX_MODULES,)
    ),
    "Tools": Request(requests.MAX_TOOLS, lambda n: tools(*numbered(n, 0))),
    "A tool's name": Request(128, lambda n: tools("a" * n)),
    "Characters in a schema": Request(schemas.MAX_CHARACTERS, lambda n: schema(title="a" * n)),
    "Values in a schema": Request(schemas.MAX_VALUES, lambda n: schema(enum=list(range(n)))),
    "Keys in one object of a schema": Request(
        schemas.MAX_KEYS, lambda n: schema(properties=numbered(n, {}))
    ),
    "`patternProperties` in a schema": Request(
        schemas.MAX_PATTERN_PROPERTIES, lambda n: schema(patternProperties=numbered(n, {}))
    ),
    "The depths at which a schema's distinct `$ref`s stand, added up": Request(
        schemas.MAX_REFERENCE_DEPTH, references
    ),
    "Characters in the grammar that is made from a request's tools": ShownBy(
        "test_a_grammar_past_its_size_is_refused", (rules.MAX_GRAMMAR_CHARACTERS,)
    ),
    "Messages in a conversation": Request(
        character.MAX_HISTORY_MESSAGES, lambda n: talk(chat_history=lines(n))
    ),
    "Characters in a conversation": Request(
        character.MAX_CONVERSATION_CHARACTERS, lambda n: talk(memory="a" * (n - 1), prompt="a")
    ),
    "Characters in a conversation once it is formatted": Request(
        checks.MAX_FORMATTED_CHARACTERS, lambda n: talk("wordy", chat_history=lines(n // 1000 + 1))
    ),
    "Characters in a speaker's name": Request(256, lambda n: talk(bot_name="a" * n)),
    "`best_of`": Request(character.MAX_BEST_OF, lambda n: submit(generation_params={"best_of": n})),
    "Stopping words": Request(
        character.MAX_STOPPING_WORDS,
        lambda n: submit(generation_params={"stopping_words": ["a"] * n}),
    ),
    "Characters in a formatter's template": Request(
        templates.MAX_TEMPLATE_CHARACTERS, lambda n: submit(formatter={"memory_template": "a" * n})
    ),
    "Placeholders in a formatter's template": Request(
        templates.MAX_PLACEHOLDERS, lambda n: submit(formatter={"bot_template": "{message}" * n})
    ),
    "Options of a question": Request(MAX_OPTIONS, lambda n: shared(question(n))),
    "Questions in a request": Request(DEFAULTS.max_decisions, lambda n: shared(*[QUESTION] * n)),
    "The state and one question": Request(None, lambda n: ("/decide", DECIDE | {"state": "?" * n})),
    "Prompts that `debias` makes": Request(
        decision_prompts.MAX_DEBIAS_PROMPTS,
        lambda n: shared(*[question(19)] * (n // 19), debias=True),
    ),
    "Characters in those prompts, besides the state": Request(
        decision_prompts.MAX_DEBIAS_CHARACTERS,
        lambda n: shared(question(10, "a" * (n // 100)), debias=True),
    ),
    "Texts to moderate": Request(
        moderations.MAX_INPUTS, lambda n: ("/v1/moderations", {"input": ["a"] * n})
    ),
    "Characters in those texts": Request(
        moderations.MAX_CHARACTERS, lambda n: ("/v1/moderations", {"input": "a" * n})
    ),
    "A voter's votes, and their feedback, in a minute": ShownBy(
        "test_each_voter_has_a_rate_limit_of_their_own", (DEFAULTS.votes_per_minute,)
    ),
    "The wait for a battle's vote": ShownBy(
        "test_a_battle_with_no_vote_is_deleted_in_time_and_one_with_a_vote_is_not",
        (battles.OPEN_SECONDS,),
    ),
    "Characters in a comment": Request(
        arena.MAX_COMMENT_CHARACTERS,
        lambda n: ("/feedback/default", {"thumbs_up": True, "comment": "a" * n}),
    ),
    "Characters in an edited reply": Request(
        arena.MAX_EDIT_CHARACTERS, lambda n: ("/feedback/default", {"edited_reply": "a" * n})
    ),
    "A turn that its request asked to store": ShownBy(
        "test_a_turn_expires", (turns.DEFAULT_DAYS * 86_400,)
    ),
    **{
        what: ShownBy("test_turns_past_their_limits_are_dropped_and_no_reply_fails", (limit,))
        for what, limit in {
            "One stored turn": turns.MAX_TURN_BYTES,
            "The turns of one user's keys, without `--store-turns`": turns.MAX_BYTES_A_USER,
            "Turns that wait for the database": turns.MAX_WAITING_BYTES,
        }.items()
    },
    "Characters in a guard's fallback": Request(
        character.MAX_FALLBACK_CHARACTERS,
        lambda n: ("/models/submit", {"model_repo": "a/b", "guard": {"fallback": "a" * n}}),
    ),
    "Judged battles in one evaluation": Request(
        arena.MAX_JUDGED_BATTLES, lambda n: evaluate(battles=n)
    ),
    "Characters in a rubric": Request(
        arena.MAX_RUBRIC_CHARACTERS, lambda n: evaluate(rubric="a" * n)
    ),
    "Models in one fit": File(
        ratings.MAX_MODELS,
        lambda path: ratings.fit(vote_file.read_votes(path)),
        lambda n: "left,right,winner\n" + "".join(f"0,{model},tie\n" for model in range(1, n)),
    ),
    "Models given to `paddock compare`": ShownBy(
        "test_compare_refuses_too_many_models", (compare.MAX_MODELS,)
    ),
    "A key's requests in a minute": ShownBy(
        "test_a_rate_limit_binds_one_key_and_says_when_to_come_back"
    ),
    "A key's requests in progress": ShownBy("test_one_key_cannot_hold_a_whole_queue"),
    "A developer's pending, deployed and inactive submissions": ShownBy(
        "test_a_teardown_makes_room_in_the_quota", (GRANT.max_submissions,)
    ),
    "What those may take of a cluster": ShownBy(
        "test_a_quota_bounds_what_a_developer_may_take_of_a_cluster",
        (GRANT.max_cpus, GRANT.max_gpus, GRANT.max_memory_mb * 2**20),
    ),
    "A developer's uploads that are not yet deployed": ShownBy(
        "test_an_upload_past_the_quota_is_refused_before_it_is_sent", (GRANT.max_upload_mb * 2**20,)
    ),
    "An alias's owners": Request(
        MAX_OWNERS, lambda n: ("/aliases/default/owners", {"owners": ["a"] * n})
    ),
    "Characters in the reason for a promotion or a rollback": Request(
        1000, lambda n: ("/aliases/default/rollback", {"reason": "a" * n})
    ),
    "Aliases that a key is limited to": Request(
        100, lambda n: ("/keys", {"user": "a", "aliases": ["a"] * n})
    ),
    "Rows of usage in one answer": ShownBy(
        "test_each_user_sees_their_own_and_an_admin_sees_all", (usage.MAX_ROWS,)
    ),
    "A developer's aliases": ShownBy("test_aliases_and_keys_run_out", (MAX_ALIASES,)),
    "Keys in force": ShownBy("test_aliases_and_keys_run_out", (keys.MAX_KEYS,)),
    "Files in an upload": Request(model_folders.MAX_FILES, archive),
    "Members of a blend": Request(
        MAX_BLEND_MEMBERS, lambda n: ("/models/submit_blend", {"submissions": list(numbered(n, 0))})
    ),
    "A key's sessions on the pages": ShownBy(
        "test_sessions_expire_and_one_key_cannot_crowd_out_another",
        (sessions.MAX_SESSIONS_PER_KEY,),
    ),
    "Log entries in a record": ShownBy(
        "test_a_record_has_the_end_of_a_long_log",
        (records.MAX_LOG_ENTRIES, submissions.MAX_ENTRY_LENGTH),
    ),
    "A key file": File(settings.MAX_KEY_FILE_BYTES, partial(settings.read_key, what="key file")),
    "A config file": File(settings.MAX_CONFIG_BYTES, read_config),
    "A model file": model_file(reader.MAX_FILE_BYTES),
    "A model file and those that it names": model_file(
        reader.MAX_TOTAL_BYTES, make=lambda n: "models: [model.yaml]\n#" + "a" * (n // 100)
    ),
    "Files that a model file names": model_file(
        reader.MAX_FILES, make=lambda _: "models: [model.yaml]"
    ),
    "Levels in a model file": model_file(
        document.MAX_DEPTH, make=lambda n: "[" * n + "0" + "]" * n
    ),
    "Values in a model file, with its aliases expanded": model_file(
        document.MAX_VALUES, make=aliased
    ),
    "Models in a model file": model_file(reader.MAX_MODELS, make=lambda n: "- model_repo: a\n" * n),
    "A conversation file": File(conversations.MAX_FILE_BYTES, conversations.read_conversations),
    "Conversations in it": File(
        arena.MAX_CONVERSATIONS, conversations.read_conversations, lambda n: "Hi\n" * n
    ),
    "`dry_sequence_breakers`": Request(
        MAX_BREAKERS, lambda n: chat(dry_sequence_breakers=["a"] * n)
    ),
    "The life of a stored response": ShownBy(_STORED_RESPONSES, (response_store.KEEP_SECONDS,)),
    "One user's stored responses": ShownBy(_STORED_RESPONSES, (response_store.MAX_BYTES_A_USER,)),
    "Characters in one text of a card": Request(
        cards.MAX_TEXT_CHARACTERS, lambda n: card(description="a" * n)
    ),
    "Placeholders in a card's memory, prompt or greeting": Request(
        cards.MAX_PLACEHOLDERS, lambda n: card(description="{{char}}" * n)
    ),
    "Entries in a card's book": Request(
        cards.MAX_LORE_ENTRIES, lambda n: card(character_book={"entries": [{}] * n})
    ),
    "Keys of one entry": Request(
        cards.MAX_LORE_KEYS, lambda n: card(character_book={"entries": [{"keys": ["a"] * n}]})
    ),
    "A character card": File(cards.MAX_FILE_BYTES, cards.read_card),
    "A file for `paddock train` or `paddock judge check`": File(
        example_files.MAX_FILE_BYTES, example_files.read_labelled_file
    ),
    "Examples in it": File(
        example_files.MAX_EXAMPLES,
        example_files.read_labelled_file,
        lambda n: "text,safe\n" + "a,yes\n" * n,
    ),
    "A trained head's card": File(
        heads.MAX_CARD_BYTES,
        lambda path: heads.read_card(path.parent),
        name=model_folders.HEAD_CARD_FILE,
    ),
    "A trained head's weights": File(
        head.MAX_WEIGHTS_BYTES, read_head, name=heads.HEAD_WEIGHTS_FILE
    ),
    "A case file": File(cases.MAX_FILE_BYTES, cases.read_cases),
    "A vote file": File(vote_file.MAX_FILE_BYTES, vote_file.read_votes),
    "Votes in it, with counts multiplied out": File(
        vote_file.MAX_VOTES, vote_file.read_votes, lambda n: f"winner,loser,count\na,b,{n}"
    ),
    "Lines above a table's header": File(
        row_files.MAX_LINES_ABOVE_HEADER,
        vote_file.read_votes,
        lambda n: "Title\n" * n + "left,right,winner\na,b,tie",
    ),
    "A state file, or piped text": File(console.MAX_INPUT_BYTES, read_piped),
    "A config, a shard index or a chat template": File(files.MAX_CONFIG_BYTES, files.read_object),
    "`tokenizer.json`": File(
        files.MAX_TOKENIZER_BYTES,
        lambda path: files.TextFiles(path.parent).tokenizer_json(),
        name="tokenizer.json",
    ),
    "A downloaded file other than weights": ShownBy(
        "test_a_large_file_that_is_no_weights_is_not_downloaded", (hub.MAX_SMALL_FILE_BYTES,)
    ),
    "An artifact's manifest": File(
        manifest.MAX_MANIFEST_BYTES,
        lambda path: manifest.read_manifest(path.parent),
        name=manifest.MANIFEST_FILE,
    ),
    "Layers or experts in `config.json`": File(
        layout.MAX_LAYERS, check_config, config_with("n_layer")
    ),
    "Labels in `config.json`": File(layout.MAX_LABELS, check_config, config_with("num_labels")),
    "Any width or vocabulary in `config.json`": File(
        layout.MAX_WIDTH, check_config, config_with("vocab_size")
    ),
    "An adapter's rank": File(
        layout.MAX_RANK,
        lambda path: layout.check_adapter_config(files.read_object(path)),
        config_with("r"),
    ),
    "A stage of the pipeline": ShownBy("test_a_stage_has_a_time_limit", (DEFAULTS.stage_seconds,)),
    "A request of the stress check or the profile": ShownBy(
        "test_a_request_past_the_time_limit_is_cancelled_and_not_measured",
        (stress_check.REQUEST_SECONDS,),
    ),
    "A replica's silence, or one step of its model": ShownBy(
        "test_a_step_past_the_limit_counts_as_a_hang", (DEFAULTS.hang_seconds,)
    ),
    "A local replica's loading": ShownBy(
        "test_a_large_model_has_longer_to_start_and_vllm_gives_up_before_the_runtime",
        (service.LOAD_SECONDS, service.LOAD_SECONDS_PER_GIB),
    ),
    "Waiting for the Hub's rate limit": ShownBy(
        "test_a_rate_limit_that_never_ends_is_named", (download.MAX_RATE_WAIT_SECONDS,)
    ),
    "Attempts at one part of a file in S3": ShownBy(
        "test_a_part_that_fails_is_moved_again_alone", (bucket.PART_ATTEMPTS,)
    ),
    "Those entries, on vLLM": ShownBy(
        "test_vllm_is_sent_nothing_past_its_limits", (limits.MAX_VLLM_BIASES,)
    ),
    "One message to or from a replica": ShownBy(
        "test_a_message_past_the_limit_is_an_error_in_either_direction", (wire.MAX_MESSAGE_BYTES,)
    ),
}
