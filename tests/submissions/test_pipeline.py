"""The stages, the reconciler and the sweeper, over scripted models."""

import asyncio
from contextlib import aclosing

import pytest
from sqlalchemy import select

from paddock.arena.queries import deployed_in
from paddock.db.submissions import KEEPS_FILES, find
from paddock.db.tables import Results, StageRow, SubmissionRow
from paddock.errors import (
    CheckpointError,
    ConflictError,
    NumericalError,
    StageError,
    StoreUnavailableError,
)
from paddock.spec.aliases import Promotion
from paddock.submissions.pipeline import STAGES
from paddock.submissions.records import Records
from paddock.work.stage_log import MAX_ATTEMPTS
from tests.support.scripted_backend import until
from tests.support.scripted_front import HANG, ScriptedService, scripted_platform
from tests.support.submissions import ScriptedClassifier, outcome, record_once, stage, submit

pytestmark = [pytest.mark.anyio, pytest.mark.usefixtures("no_waiting")]

TOKEN = "hf_NotARealTokenOnlyForThisTest"


async def held_in_quantize(platform, **fields):
    platform.runtime.failures = [HANG]
    id = await submit(platform, **fields)
    await record_once(platform, id, lambda record: stage(record, "quantize").status == "running")
    return id


async def test_each_stage_runs_once_and_the_replica_that_was_checked_serves(platform):
    record = await outcome(platform, await submit(platform))
    assert [change.status for change in record.status_history] == ["pending", "deployed"]
    assert [(s.name, s.status, s.attempts) for s in record.stages] == [
        (n, "done", 1) for n in STAGES
    ]
    assert all(each.seconds >= 0 for each in record.stages)
    assert {entry.stage for entry in record.logs} == {None, *STAGES}
    assert (record.stress_check.requests, record.latencies) == (2, None)
    assert platform.fleet.resolve("org/model").loaded
    assert platform.runtime.loaded == ["org-model_v1"]


async def test_a_follower_reads_the_record_again_only_after_a_write(platform, monkeypatch):
    monkeypatch.setattr("paddock.submissions.records._POLL_SECONDS", 0)
    id, versions = await held_in_quantize(platform), [1, 1, 1, 2, 2]

    class Polled:
        read = platform.db.read

        async def version(self):
            return versions.pop(0)

    async with aclosing(Records(Polled()).follow(id)) as records:
        await anext(records)
        await anext(records)
    assert versions == []


async def test_a_passing_fault_is_tried_again_but_not_for_ever(platform):
    outage = StoreUnavailableError("The store is down.")
    platform.runtime.failures = [outage] * (MAX_ATTEMPTS - 1)
    record = await outcome(platform, await submit(platform))
    assert (record.status, stage(record, "quantize").attempts) == ("deployed", MAX_ATTEMPTS)
    platform.runtime.failures = [outage] * MAX_ATTEMPTS
    record = await outcome(platform, await submit(platform))
    assert (record.status, record.status_reason) == ("failed", "The store is down.")


@pytest.mark.parametrize(
    ("failure", "reason"),
    [
        (CheckpointError("Shard \0 2 is \ud800 cut short."), r"Shard \x00 2 is \ud800 cut short."),
        (KeyError("private"), "It failed unexpectedly. The server's log has the cause."),
    ],
    ids=["known", "a bug"],
)
async def test_any_other_fault_fails_it_at_once(platform, failure, reason):
    platform.runtime.failures = [failure]
    record = await outcome(platform, id := await submit(platform))
    failed = stage(record, "quantize")
    assert (failed.status, failed.attempts) == ("failed", 1)
    assert failed.error == record.status_reason == reason
    with pytest.raises(StageError, match="is failed"):
        await platform.lifecycle.deployment(id)


async def test_a_stage_has_a_time_limit(tmp_path):
    async with scripted_platform(tmp_path, stage_seconds=0.5) as platform:
        platform.runtime.failures = [HANG]
        record = await outcome(platform, await submit(platform))
    assert "passed its time limit of 0.5 s" in record.status_reason


async def test_a_failed_stress_check_frees_what_was_made(platform):
    class Broken(ScriptedService):
        def generate(self, request):
            if request.prompt.kind == "character":  # so not the warm-up
                self.script = [NumericalError("Logits are NaN.")]
            return super().generate(request)

    platform.runtime.service = Broken()
    record = await outcome(platform, await submit(platform))
    assert "2 of 2 stress-check requests failed. The first: Logits are NaN." in record.status_reason
    assert record.stress_check.mean is None
    await until(lambda: platform.store.keys() == platform.runtime.loaded == [])


async def test_limits_that_cannot_fit_the_context_fail_it(platform):
    id = await submit(platform, generation_params={"max_input_tokens": 512})
    assert "context of 512" in (await outcome(platform, id)).status_reason


async def test_an_orderly_stop_is_resumed_and_a_stage_that_keeps_dying_is_not(
    database_url, tmp_path
):
    def as_if_killed(session):
        row = session.get_one(StageRow, (id, "quantize"))
        assert (row.status, row.attempts, row.strikes) == ("waiting", 1, 0)
        row.status, row.strikes = "running", MAX_ATTEMPTS

    async with scripted_platform(tmp_path, database_url=database_url) as platform:
        id = await held_in_quantize(platform)
        await platform.lifecycle.deactivate(id)
        await record_once(platform, id, lambda r: stage(r, "quantize").status == "waiting")
        await platform.db.write(as_if_killed)
        stopped = await held_in_quantize(platform)
    async with scripted_platform(tmp_path, database_url=database_url) as platform:
        assert (await outcome(platform, stopped)).status == "deployed"
        await platform.lifecycle.redeploy(id)
        assert "quantize stage began 4 times" in (await outcome(platform, id)).status_reason
        assert len(platform.runtime.orders) == 1


async def test_deactivation_pauses_a_pipeline_and_redeploying_resumes_it(platform):
    id = await held_in_quantize(platform)
    await platform.lifecycle.deactivate(id)
    assert (await outcome(platform, await submit(platform, "org/next"))).status == "deployed"
    await platform.lifecycle.redeploy(id)
    history = [change.status for change in (await outcome(platform, id)).status_history]
    assert history == ["pending", "inactive", "pending", "deployed"]


async def test_teardown_ends_a_pipeline_for_good(platform):
    await platform.lifecycle.teardown(id := await held_in_quantize(platform))
    seconds = stage(await platform.records.get(id), "quantize").seconds
    with pytest.raises(ConflictError, match="Resubmit"):
        await platform.lifecycle.redeploy(id)
    again = await platform.submissions.resubmit(id, {})
    assert (await outcome(platform, again)).status == "deployed"
    assert {each.status for each in (await platform.records.get(id)).stages} == {"done", "skipped"}
    assert stage(await platform.records.get(id), "quantize").seconds == seconds


async def test_an_artifact_goes_with_the_last_submission_that_refers_to_it(platform):
    first = (await outcome(platform, await submit(platform))).submission_id
    second = await platform.submissions.resubmit(first, {"generation_params": {"best_of": 2}})
    assert stage(await outcome(platform, second), "download").status == "skipped"
    await platform.lifecycle.teardown(first)
    await platform.lifecycle.deactivate(second)
    await until(lambda: not platform.fleet.leaving)
    await platform.store_keeper.sweep()
    assert (platform.store.keys(), platform.runtime.loaded) == (["org-model"], [])
    await platform.lifecycle.teardown(second)
    await until(lambda: not platform.store.keys())


async def test_a_hub_token_is_never_shown_and_is_gone_once_the_artifact_is_stored(tmp_path, caplog):
    def files_with_token():
        files = filter(lambda path: path.is_file(), tmp_path.rglob("*"))
        return [path for path in files if TOKEN.encode() in path.read_bytes()]

    caplog.set_level("DEBUG", "paddock")
    async with scripted_platform(tmp_path) as platform:
        id = await held_in_quantize(platform, hf_token=TOKEN)
        assert {path.stat().st_mode & 0o077 for path in files_with_token()} == {0}
    async with scripted_platform(tmp_path) as platform:
        record = await outcome(platform, id)
        assert platform.runtime.orders[0].token == TOKEN
        assert files_with_token() == []
    assert TOKEN not in record.model_dump_json() + caplog.text


async def test_a_reward_model_is_shared_unlisted_and_freed_after_its_last_user(platform):
    platform.runtime.services["reward-org-taste_v1"] = taste = ScriptedClassifier()
    ids = [await submit(platform, repo, reward_model="org/taste") for repo in ("a/a", "b/b")]
    for id in ids:
        assert (await outcome(platform, id)).reward_submission_id == "reward-org-taste_v1"
    assert len(taste.requests) == 1 + 2 * 2  # its warm-up, and each stress check
    assert list(await platform.records.statuses()) == ids
    await platform.lifecycle.teardown(ids[0])
    with pytest.raises(ConflictError, match="reward model of b-b_v1"):
        await platform.lifecycle.teardown("reward-org-taste_v1")
    await platform.lifecycle.teardown(ids[1])
    await until(lambda: platform.store.keys() == platform.runtime.loaded == [])


async def test_a_model_of_the_wrong_kind_is_named(platform):
    platform.runtime.services["org-taste_v1"] = ScriptedClassifier()
    record = await outcome(platform, await submit(platform, "org/taste"))
    assert "cannot chat" in record.status_reason
    record = await outcome(platform, await submit(platform, reward_model="org/chatty"))
    assert "must be a sequence classifier" in record.status_reason
    assert stage(record, "download").attempts == 0


async def test_a_restart_brings_back_what_was_deployed_and_its_aliases(database_url, tmp_path):
    async with scripted_platform(tmp_path, database_url=database_url) as platform:
        ids = [
            (await outcome(platform, await submit(platform, repo))).submission_id for repo in "abc"
        ]
        await platform.aliases.promote(ids[0], Promotion(alias="live"))
        await platform.lifecycle.pin(ids[0])
        await platform.lifecycle.deactivate(ids[2])
    async with scripted_platform(tmp_path, database_url=database_url) as platform:
        assert platform.fleet.resolve("live").name == ids[0]
        for pinned, loaded in ((True, ids[:1]), (False, ids[:2])):
            await platform.fleet_sync.restore(pinned=pinned)
            assert platform.runtime.loaded == loaded
        assert platform.runtime.orders == []


@pytest.mark.slow
async def test_two_servers_share_the_work_and_run_no_stage_twice(postgres, tmp_path):
    url = postgres.new_url()
    async with scripted_platform(tmp_path, database_url=url) as first:
        held = await held_in_quantize(first)
        with first.home.scratch() as being_written:
            async with scripted_platform(tmp_path, database_url=url) as second:
                ids = await asyncio.gather(*(submit(each) for each in (first, second) * 4))
                assert sorted(ids) == [f"org-model_v{n}" for n in range(2, 10)]
                await outcome(second, min(ids))
                await second.lifecycle.teardown(held)  # which frees the first server
                for id in ids:
                    record = await outcome(first, id)
                    assert [each.attempts for each in record.stages] == [1] * len(STAGES)
                    assert first.fleet.resolve(id).name == id
                assert len(first.runtime.orders + second.runtime.orders) == 1 + len(ids)
            assert being_written.is_dir()


async def test_recipes_of_one_model_share_a_replica_and_each_has_its_own_life(platform):
    first, second = [
        (await outcome(platform, await submit(platform, generation_params=params))).submission_id
        for params in ({"temperature": 0.5}, {"best_of": 2})
    ]
    other = (await outcome(platform, await submit(platform, max_context=256))).submission_id
    assert platform.runtime.loaded == [first, other]
    replicas = platform.fleet.get(second).model.replicas
    await platform.lifecycle.deactivate(first)
    await until(lambda: replicas.submissions == [second])
    await platform.lifecycle.redeploy(first)
    await outcome(platform, first)
    assert platform.fleet.get(first).model.replicas is replicas
    for id in (first, second):
        assert replicas.available
        await platform.lifecycle.teardown(id)
    await until(lambda: platform.runtime.loaded == [other])


async def test_no_character_in_a_submission_or_its_results_stops_a_query(platform):
    await submit_odd_characters(platform)


async def test_nor_does_one_that_the_database_has_no_encoding_for(postgres, tmp_path):
    url = postgres.new_url(encoding="SQL_ASCII")
    async with scripted_platform(tmp_path, database_url=url) as platform:
        await submit_odd_characters(platform)


async def submit_odd_characters(platform):
    template, name = "a\0b \\u0000 \\\U0001f642 {memory}", "Zo\u00eb \\u0000"
    id = await submit(platform, formatter={"memory_template": template}, model_name=name)
    record = await outcome(platform, id)
    assert record.status == "deployed"
    assert record.formatter.memory_template == template
    assert platform.fleet.names.entries[id].names == ("org/model", name)

    def look_inside(session):
        row = find(session, id)
        row.results = row.results.updated(Results(request_mark="\0\u00eb", retired_at_vote=7))
        row.status = "failed"
        kept = session.scalars(select(SubmissionRow.id).where(KEEPS_FILES)).all()
        row.status = "deployed"
        return kept, deployed_in(session, row.arena)

    assert await platform.db.write(look_inside) == ([], {id: 7})
