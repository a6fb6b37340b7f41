"""Keeps sessions with MCP servers open between calls, since a server may hold state in one."""

import asyncio
from collections.abc import Awaitable, Callable, Hashable
from contextlib import AbstractAsyncContextManager, suppress
from typing import TYPE_CHECKING, TypeVar

if TYPE_CHECKING:
    from mcp import Client

T = TypeVar("T")
Connect = Callable[[], AbstractAsyncContextManager["Client"]]

IDLE_SECONDS = 600
MAX_SESSIONS = 64  # Each with a stdio server is a process.


class Session:
    """One connection. It has a task of its own, since the SDK must open and close it in the same one."""

    def __init__(self, connect: Connect) -> None:
        self.users = 0
        self._client: asyncio.Future[Client] = asyncio.get_running_loop().create_future()
        self._timer: asyncio.TimerHandle | None = None
        self.holder = asyncio.create_task(self._hold(connect))

    async def _hold(self, connect: Connect) -> Exception:
        try:
            async with connect() as client:
                self._client.set_result(client)
                await asyncio.Event().wait()
        except Exception as error:  # noqa: BLE001
            return error
        except asyncio.CancelledError:
            pass
        return ConnectionError("the session was closed")

    async def opened(self) -> None:
        await self.use(lambda _: asyncio.sleep(0), None)

    async def use(self, work: Callable[["Client"], Awaitable[T]], seconds: float | None) -> T:
        """Raises what ended the connection, if it ends first. Giving up closes it, unless others are using it."""

        async def do() -> T:
            async with asyncio.timeout(seconds):
                return await work(await asyncio.shield(self._client))

        self.users += 1
        if self._timer:
            self._timer.cancel()
        doing = asyncio.create_task(do())
        try:
            await asyncio.wait([doing, self.holder], return_when=asyncio.FIRST_COMPLETED)
            if not doing.done():
                raise self.holder.result()
            return doing.result()
        except (TimeoutError, asyncio.CancelledError):
            if self.users == 1:
                self.close()
            raise
        finally:
            doing.cancel()
            self.users -= 1
            if not self.users:
                self._timer = asyncio.get_running_loop().call_later(IDLE_SECONDS, self.close)

    def close(self) -> None:
        if not self.is_closed:
            self.holder.cancel()

    @property
    def is_closed(self) -> bool:
        return self.holder.done() or bool(self.holder.cancelling())


async def _probe(client: "Client") -> None:
    """Raises unless the session is alive. One that is only told to slow down keeps its state."""
    from perdure.tools.mcp_refusals import is_throttled

    try:
        await client.session.list_tools()
    except Exception as error:
        if not is_throttled(error):
            raise


class Sessions:
    """The open sessions of one process, least recently used first."""

    def __init__(self) -> None:
        self._known: dict[Hashable, Session] = {}
        self._holders: set[asyncio.Task[Exception]] = set()

    async def get(self, key: Hashable, connect: Connect, seconds: float, had_one: bool) -> tuple[Session, bool]:
        """A session that answers, and whether it replaces one that was lost."""
        if old := self._known.pop(key, None):
            self._known[key] = old
            with suppress(Exception):
                if not old.is_closed:
                    # Asked first, so that a dead session fails no call that a new one would have served.
                    if not old.users:
                        await old.use(_probe, seconds)
                    return old, False
            old.close()
        self._make_room()
        self._known[key] = new = Session(connect)
        self._holders.add(new.holder)
        new.holder.add_done_callback(self._holders.discard)
        try:
            await new.opened()
        except BaseException:
            if not old:  # Or else it stays, closed, so that the loss is told once the server is back.
                self._known.pop(key, None)
            raise
        return new, had_one or old is not None

    def _make_room(self) -> None:
        idle = [key for key, session in self._known.items() if not session.users]
        for key in idle[: max(len(self._known) + 1 - MAX_SESSIONS, 0)]:
            self._known.pop(key).close()

    async def close(self) -> None:
        for session in self._known.values():
            session.close()
        await asyncio.gather(*self._holders, return_exceptions=True)
