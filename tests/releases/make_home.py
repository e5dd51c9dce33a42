"""Runs a real server on tiny random models, and packs up what it stored.

The archive has the `home`, the files beside it, some `artifacts` that no submission has, and
`seen.json`: the keys, requests with what the server answered, and the scores that artifacts gave.
"""

import io
import json
import lzma
import shutil
import sqlite3
import sys
import tarfile
import tempfile
from contextlib import chdir, closing
from pathlib import Path

from paddock.db.tables import Base
from paddock.engine.machine import instruction_set
from paddock.model_files.reader import read_model_file
from tests.releases.tiny_models import make_families, make_safety_judge, scores_of
from tests.releases.use_server import KEY, use_server
from tests.support.server import WITH_ANY_JUDGE, running_server

ELSEWHERE = "/srv/paddock"  # stands in the records for the folder that the home was made in
CONFIG = """\
home = "home"
api-key-file = "key.txt"
max-context = 2048
kv-cache-mb = 16
judge = "tiny-bf16_v1"
evaluate = false
store-turns = 30
eligibility = ["num_battles>=2"]
"""
MODEL_FILE = """\
model_repo: example/tiny
model_name: tiny-q4
quantization: q4
generation_params: {temperature: 0.9, best_of: 2, max_input_tokens: 96, max_output_tokens: 4}
formatter:
  memory_template: "<|im_start|>system\\n{bot_name}: {memory}<|im_end|>\\n"
  truncate_by_message: true
resources: {cpus: 1}
autoscaling: {min_replicas: 0, max_replicas: 2}
openai_defaults: {temperature: 0.5}
"""
NEVER = 2.0**33  # in the year 2242
# Every other column must hold a value, so that a new one cannot be left out unnoticed.
MAY_BE_EMPTY = (
    *("leases.", "sessions.", "battles.expires"),  # these soon end
    *("stages.task_", "stages.progress"),  # so does the work that these describe
    "secrets.",  # only a remote model keeps one
    "boards.length_effect",  # only --control-length fits it
)


def make_home():
    """The archive's bytes."""
    with tempfile.TemporaryDirectory() as scratch:
        scratch = Path(scratch).resolve()
        (kept := scratch / "kept").mkdir()
        with chdir(scratch):  # a head's card keeps its base's path as it was given
            seen = _run_server(kept)
            make_safety_judge(Path("tiny"), kept / "artifacts" / "safety judge")
        make_families(scratch / "families", kept / "artifacts")
        scored = [*kept.glob("artifacts/*"), *kept.glob("home/artifacts/*.head-*")]
        seen["scores"] = {str(each.relative_to(kept)): scores_of(each) for each in sorted(scored)}
        seen["kernels"] = instruction_set()
        (kept / "seen.json").write_text(json.dumps(seen).replace(str(scratch), ELSEWHERE))
        _tidy(kept / "home", scratch)
        return _pack(kept, scratch)


def _run_server(kept):
    for name, text in {"paddock.toml": CONFIG, "model.yaml": MODEL_FILE, "key.txt": KEY}.items():
        (kept / name).write_text(text)
    model_file = read_model_file(kept / "model.yaml").model_dump(mode="json")
    flags = ("--config", kept / "paddock.toml", "--max-kl", 10, "--target-latency", 0.001)
    as_usual = {"PADDOCK_JUDGE": "", "PADDOCK_SANITY_CHECK": ""}
    with running_server(
        None, *flags, home=kept / "home", program=WITH_ANY_JUDGE, env=as_usual
    ) as server:
        return use_server(server.url, model_file["models"][0]) | {"model_file": model_file}


def _tidy(home, scratch):
    """Leaves the database and the store, with no trace of where they were made."""
    with closing(sqlite3.connect(home / "paddock.db", isolation_level=None)) as db:
        columns = "SELECT t.name, c.name FROM sqlite_master t, pragma_table_info(t.name) c"
        for table, column in db.execute(f"{columns} WHERE t.type = 'table'").fetchall():
            db.execute(
                f'UPDATE "{table}" SET "{column}" = replace("{column}", :old, :new) '
                f'WHERE instr("{column}", :old)',
                {"old": str(scratch), "new": ELSEWHERE},
            )
        for table in ("turns", "responses"):  # or a later server would delete them as it starts
            db.execute(f"UPDATE {table} SET expires = ?", (NEVER,))
        db.execute("VACUUM")
        unused = [
            str(column)
            for table in Base.metadata.tables.values()
            for column in table.columns
            if db.execute(f'SELECT count("{column.name}") FROM "{table}"').fetchone() == (0,)
        ]
    missing = [name for name in unused if not name.startswith(MAY_BE_EMPTY)]
    assert not missing, f"Nothing is stored in {missing}. Add a use to use_server.py."
    for path in home.iterdir():
        if path.name not in ("paddock.db", "artifacts"):
            shutil.rmtree(path) if path.is_dir() else path.unlink()


def _pack(kept, scratch):
    def anonymous(member):
        return member.replace(uid=0, gid=0, uname="", gname="", mtime=0, deep=False)

    with tarfile.open(fileobj=(packed := io.BytesIO()), mode="w", dereference=True) as archive:
        for path in sorted(kept.iterdir()):
            archive.add(path, path.name, filter=anonymous)
    for path in filter(Path.is_file, kept.rglob("*")):
        for place in (scratch, Path.cwd(), Path.home(), sys.prefix):
            assert f"{place}/".encode() not in path.read_bytes(), f"{path} names {place}"
    assert b'"int4_panels"' in packed.getvalue()
    return lzma.compress(packed.getvalue(), preset=9)
