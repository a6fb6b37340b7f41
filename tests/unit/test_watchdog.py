"""Background loops are restarted, and one bad item does not stop the rest."""

import asyncio

import pytest

from perdure import watchdog


@pytest.fixture(autouse=True)
def quick_checks(monkeypatch):
    monkeypatch.setattr(watchdog, "_CHECK_SECONDS", 0.01)


def watch(loop, until):
    dog = watchdog.Watchdog(0.05, lambda error: isinstance(error, ConnectionError))

    async def run():
        async with asyncio.timeout(10), dog.running({"loop": lambda: loop(dog)}):
            await until.wait()

    asyncio.run(run())


@pytest.mark.parametrize("trouble", ["stalled", "failing"])
def test_a_loop_that_hangs_or_dies_is_reported_and_started_again(trouble):
    seen, done = [], asyncio.Event()

    async def loop(dog):
        seen.append(dog.troubles())
        if len(seen) == 1:
            await (asyncio.Event().wait() if trouble == "stalled" else asyncio.sleep(1 / 0))
        watchdog.progressed()
        seen.append(dog.troubles())
        done.set()
        await watchdog.rest(10)

    watch(loop, done)
    assert seen == [{}, {"loop": trouble}, {}]


def test_a_bad_item_is_set_aside_and_an_outage_only_ends_the_round():
    tried, done = [], asyncio.Event()

    async def work(item):
        tried.append(item)
        if item != "good":
            raise ConnectionError if item == "outage" else KeyError

    async def loop(_):
        for _ in range(2):
            with watchdog.lap():
                await watchdog.for_each(["bad", "good", "outage", "good"], work)
        done.set()
        await watchdog.rest(10)

    watch(loop, done)
    assert tried == ["bad", "good", "outage", "good", "outage"]
