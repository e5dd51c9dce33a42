"""Calling tasks off."""

import asyncio
from contextlib import suppress

import pytest

from paddock.concurrency import call_off

pytestmark = pytest.mark.anyio


async def test_a_second_caller_waits_for_the_clean_up_and_does_not_cut_it_short():
    cleaning, may_end, cleaned = asyncio.Event(), asyncio.Event(), []

    async def work():
        try:
            await asyncio.Event().wait()
        finally:
            cleaning.set()
            await may_end.wait()
            cleaned.append(True)

    task = asyncio.create_task(work())
    first = asyncio.create_task(call_off(task))
    await cleaning.wait()
    asyncio.get_running_loop().call_soon(may_end.set)
    await call_off(task)
    assert cleaned == [True]
    await first


async def test_a_task_is_called_off_while_a_timeout_of_its_own_expires():
    expiring = asyncio.Event()

    async def work():
        with suppress(TimeoutError):
            async with asyncio.timeout(0):
                try:
                    await asyncio.Event().wait()
                finally:
                    expiring.set()
                    await asyncio.sleep(5)

    task = asyncio.create_task(work())
    await expiring.wait()
    await call_off(task)
    assert task.cancelled()
