import asyncio
from types import SimpleNamespace

import pytest

from paddock.errors import BusyError, ModelNotFoundError, UnavailableError
from paddock.fleet.deployment import Deployment
from paddock.fleet.fleet import Fleet
from paddock.fleet.names import assign_ids


def deployment(name, repo="org/model", aliases=(), max_queue=2):
    service = SimpleNamespace(available=True)
    return Deployment(name, repo, service, max_queue=max_queue, aliases=aliases)


def fleet_of(*deployments):
    fleet = Fleet()
    for each in deployments:
        fleet.add(each)
    fleet.finish_starting()
    return fleet


def test_a_model_goes_by_its_id_its_alias_or_its_repo():
    old, new = deployment("m_v1", aliases=("default",)), deployment("m_v2")
    fleet = fleet_of(old, new, deployment("other_v1", repo="m_v1"))
    assert [fleet.resolve(name) for name in ("m_v1", "default", None)] == [old] * 3
    assert [fleet.resolve(name) for name in ("m_v2", "org/model")] == [new] * 2
    with pytest.raises(ModelNotFoundError, match=r"'nope'.*org/model"):
        fleet.resolve("nope")


def test_without_the_alias_only_a_lone_model_is_the_default():
    lone = deployment("a_v1")
    assert fleet_of(lone).resolve(None) is lone
    with pytest.raises(ModelNotFoundError):
        fleet_of(lone, deployment("b_v1")).resolve(None)


def test_the_first_model_serves_while_the_next_is_prepared():
    fleet, first = Fleet(), deployment("a_v1")
    fleet.add(first)
    assert fleet.resolve("a_v1") is first
    assert not fleet.ready
    with pytest.raises(UnavailableError):
        fleet.resolve("b_v1")


def test_the_fleet_is_not_ready_while_a_replica_is_down():
    model = deployment("a_v1")
    fleet = fleet_of(model)
    assert fleet.ready
    model.backend.available = False
    assert not fleet.ready


def test_admission_is_per_model_and_a_failure_frees_its_place():
    full, other = deployment("a_v1"), deployment("b_v1")
    with full.admit(), full.admit(), other.admit():
        with pytest.raises(BusyError), full.admit():
            pass
        assert (full.in_flight, other.in_flight) == (2, 1)
    with pytest.raises(KeyError), full.admit():
        raise KeyError
    assert full.in_flight == 0


@pytest.mark.anyio
async def test_draining_refuses_new_requests_and_waits_for_the_last_old_one():
    model = deployment("a_v1")
    fleet = fleet_of(model)
    with model.admit():
        with model.admit():
            draining = asyncio.create_task(fleet.drain())
            await asyncio.wait([draining], timeout=0.01)
        await asyncio.wait([draining], timeout=0.01)
        assert not draining.done()
        assert not fleet.ready
        with pytest.raises(UnavailableError):
            fleet.resolve("a_v1")
        with pytest.raises(UnavailableError), model.admit():
            pass
    await draining


def test_ids_count_each_slug_and_ignore_repeats():
    assert assign_ids(["a/b.c", "a/b-c", "a/b.c"]) == {"a/b.c": "a-b-c_v1", "a/b-c": "a-b-c_v2"}


def test_a_folder_is_named_by_the_end_of_its_path(tmp_path):
    names = ["one/checkpoint-500", "two/checkpoint-500", "a-long-experiment-name-checkpoint-500"]
    for name in names:
        (tmp_path / name).mkdir(parents=True)
    first, second, long = assign_ids(f"{tmp_path / name}/" for name in names).values()
    assert (first, second) == ("checkpoint-500_v1", "checkpoint-500_v2")
    assert "name-checkpoint-500_" in long
