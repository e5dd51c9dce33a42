"""The tokens that an adapter added or retrained. peft saves whole tables for the sake of a few."""

import re
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from paddock.checkpoints import layout
from paddock.checkpoints.adapters.settings import LoraSettings, NeedsMergeError
from paddock.checkpoints.layout import AdapterSource
from paddock.checkpoints.reader import Checkpoint, TensorFiles
from paddock.checkpoints.weights import Tensor, name_tensors
from paddock.engine.graph import Graph
from paddock.engine.tensors import Floats
from paddock.errors import CheckpointError
from paddock.spec.model_folders import tokenizer_of_run
from paddock.text.files import read_text
from paddock.text.tokenizer import Tokenizer

MAX_OWN_TOKENS = 1024

_TABLE = re.compile(r"(.+?)(\.token_adapter)?(\.base_layer)?\.weight")
_TRAINED_TOKENS = ".token_adapter.trainable_tokens_delta"  # rows that replace the table's
_ROWS_AT_ONCE = 4096
_SAME_WITHIN = 1e-6  # a table that went through float16 has lost its smallest values

Rows = dict[int, Floats]  # by token


def read_tokens(
    source: AdapterSource,
    files: TensorFiles,
    saved: Mapping[str, str],
    settings: LoraSettings,
    graph: Graph,
) -> tuple[Rows, Rows]:
    """The embeddings and the head's rows of each token that differs from the base's in either.

    `saved` has the files' name for each tensor that is no factor.
    """
    own_size = _vocabulary_size(source.folder)
    size = own_size or layout.MAX_WIDTH
    if not saved and (own_size or 0) <= graph.vocabulary_size:
        return {}, {}
    originals = _base_tables(source, graph)
    embedding, head = originals
    changed: dict[str, Rows] = {embedding: {}}
    changed[head] = changed[embedding] if graph.ties_head else {}
    for name in sorted(saved, key=lambda name: name.endswith(_TRAINED_TOKENS)):
        whole, shape = _TABLE.fullmatch(name), files.shape(saved[name])
        module = whole[1] if whole else name.removesuffix(_TRAINED_TOKENS)
        table = f"{module}.weight"
        if table not in originals or shape[1:] != originals[table].shape[1:]:
            raise NeedsMergeError(f"of its tensor {name:.100}")
        if whole:
            changed[table] |= _changed_rows(files, saved[name], originals[table], size)
        elif table == embedding or not graph.ties_head:  # or else they were saved twice
            ids = settings.trained_tokens(module, is_embedding=table == embedding)
            if len(ids) != shape[0]:
                raise NeedsMergeError("of its `trainable_token_indices`")
            changed[table] |= zip(ids, files.read(saved[name]).astype(np.float32), strict=True)

    added = set(range(graph.vocabulary_size, own_size or 0))
    if any(added - rows.keys() for rows in changed.values()):
        raise lacks_embeddings(source.name, len(added))
    ids = sorted({id for rows in changed.values() for id in rows if 0 <= id < size})
    _check_few(len(ids))
    if ids and not own_size and ids[-1] >= (_vocabulary_size(source.base.folder) or 0):
        raise lacks_tokenizer(source.name)

    def rows_of(table: str) -> Rows:
        own = changed[table]
        return {id: own[id] if id in own else _row(originals[table], id) for id in ids}

    return rows_of(embedding), rows_of(head)


def lacks_embeddings(adapter: str, count: int) -> CheckpointError:
    return CheckpointError(
        f"The adapter {adapter} has {count:,} more tokens than its base model, and did not save "
        "their embeddings, so nobody can know what it was trained with. Save it with "
        '`save_embedding_layers=True`, or train it with `modules_to_save=["embed_tokens", '
        '"lm_head"]`.'
    )


def lacks_tokenizer(adapter: str) -> CheckpointError:
    return CheckpointError(
        f"The adapter {adapter} has embeddings for tokens that its base model lacks, and no "
        "tokenizer to say what they are. Call the tokenizer's `save_pretrained()` on its folder."
    )


def _base_tables(source: AdapterSource, graph: Graph) -> dict[str, Tensor]:
    """Its embeddings, and then its head."""
    if len(graph.embeddings) > 1:
        raise NeedsMergeError("it changes tokens, and the model has several embeddings for each")
    embedding, head = graph.embeddings[0].table, graph.head.projections[0].weight
    try:
        base = name_tensors(Checkpoint(source.base.folder))
        return {
            embedding: base.get(embedding) or base[head],
            head: base.get(head) or base[embedding],
        }
    except (CheckpointError, KeyError):
        raise NeedsMergeError("its base's embeddings must be converted first") from None


def _changed_rows(files: TensorFiles, saved: str, original: Tensor, size: int) -> Rows:
    changed: Rows = {}
    for first in range(0, min(size, files.shape(saved)[0]), _ROWS_AT_ONCE):
        some = slice(first, min(first + _ROWS_AT_ONCE, size))
        rows, before = (
            each.astype(np.float32) for each in (files.read(saved, some), original.read(some))
        )
        shared = min(len(rows), len(before))
        differ = np.abs(rows[:shared] - before[:shared]).max(axis=1) > _SAME_WITHIN
        for row in (*np.flatnonzero(differ).tolist(), *range(shared, len(rows))):
            changed[first + row] = rows[row].copy()
        _check_few(len(changed))
    return changed


def _check_few(tokens: int) -> None:
    if tokens > MAX_OWN_TOKENS:
        raise NeedsMergeError(f"it changes the embeddings of more than {MAX_OWN_TOKENS:,} tokens")


def _row(table: Tensor, id: int) -> Floats:
    row: Floats = table.read(slice(id, id + 1))[0].astype(np.float32)
    return row


def _vocabulary_size(folder: Path) -> int | None:
    """Of its own tokenizer, if it has one."""
    name = layout.TOKENIZER_FILE
    if (path := tokenizer_of_run(folder).get(name, folder / name)).is_file():
        return Tokenizer(read_text(path), ()).size
    if layout.has_tokenizer(layout.list_folder(folder)):
        raise NeedsMergeError("a tokenizer must be converted first")
    return None
