"""Empties the outbox: wakes, replies to other services' workflows, and webhooks."""

import asyncio
from collections import Counter
from datetime import timedelta
from functools import partial

import httpx2
from standardwebhooks import Webhook as Signer
from temporalio.service import RPCError, RPCStatusCode

from perdure import watchdog
from perdure.domain.backoff import backoff
from perdure.domain.base import now
from perdure.domain.errors import Refusal
from perdure.domain.runs.protocol import Forgetting
from perdure.domain.runs.reports import ReplyTo, Webhook, WebhookAttempt
from perdure.domain.text import to_json_text
from perdure.logs import log, log_defect
from perdure.runtime import Runtime
from perdure.store.agents import secrets
from perdure.store.db.database import is_transient
from perdure.store.runs import outbox, refusals, runs
from perdure.store.runs.outbox import Channel, Delivery, Follow, Forget, Unfollow, Wake
from perdure.store.runs.refusals import Refused
from perdure.tools.network import checked_client

IN_FLIGHT = 400  # For each channel.
TENANTS_SHARE = 100
_LEASED_AT_ONCE = 10
ATTEMPT_SECONDS = {Channel.TEMPORAL: 4, Channel.HTTP: 15}
LONGEST_WEBHOOK_GAP = 3600
_HOPELESS = (RPCStatusCode.NOT_FOUND, RPCStatusCode.INVALID_ARGUMENT)


class OutboxSender:
    """Leases deliveries from the outbox and sends them, until each arrives or is given up."""

    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime
        self._database = runtime.database

    def loops(self) -> dict[str, watchdog.Loop]:
        return {f"outbox:{channel}": partial(self._run, channel) for channel in Channel}

    async def _run(self, channel: Channel) -> None:
        sending: dict[asyncio.Task[None], str] = {}  # With each one's tenant.
        with self._runtime.events.subscribe(channel) as subscription:
            async with asyncio.TaskGroup() as group:
                while True:
                    sending = {task: tenant_id for task, tenant_id in sending.items() if not task.done()}
                    for delivery in (leased := await self._lease(channel, Counter(sending.values()))):
                        task = group.create_task(self._attempt(delivery, ATTEMPT_SECONDS[channel]))
                        task.add_done_callback(lambda _: subscription.hints.put_nowait(None))  # Its lane is free.
                        sending[task] = delivery.tenant_id
                    if len(leased) < _LEASED_AT_ONCE:
                        await subscription.any()

    async def _lease(self, channel: Channel, in_flight: Counter[str]) -> list[Delivery]:
        """A tenant's share shrinks with the room that is left, so when several fill theirs, the next finds some."""
        room = IN_FLIGHT - in_flight.total()
        full = [tenant_id for tenant_id, count in in_flight.items() if count >= min(room // 2, TENANTS_SHARE)]
        duration = timedelta(seconds=ATTEMPT_SECONDS[channel] + 2)
        with watchdog.lap():
            async with self._database.connection() as conn:
                return await outbox.lease(conn, channel, min(room, _LEASED_AT_ONCE), duration, full)
        return []

    async def _attempt(self, delivery: Delivery, seconds: float) -> None:
        """Sends one delivery. If this fails, the lease runs out, and the delivery is tried again."""
        try:
            if isinstance(delivery.target, Webhook):
                await self._post(delivery, delivery.target, seconds)
            else:
                await self._signal(delivery, delivery.target, seconds)
        except Exception as error:  # noqa: BLE001
            if isinstance(error, RPCError | TimeoutError) or is_transient(error):
                log.warning("a delivery must wait", agent=delivery.agent_id, error=type(error).__name__)
            else:
                log_defect("a delivery failed", error, agent=delivery.agent_id)

    async def _signal(
        self, delivery: Delivery, target: Wake | Forget | Follow | Unfollow | ReplyTo, seconds: float
    ) -> None:
        workflows, heartbeat_seconds = self._runtime.workflows, self._runtime.settings.heartbeat_seconds
        async with asyncio.timeout(seconds):
            if isinstance(target, Wake):
                await workflows.wake(target.thread, only_input=target.only_input)
            elif isinstance(target, Forget):
                await workflows.forget(Forgetting(item_id=target.item_id, heartbeat_seconds=heartbeat_seconds))
            elif isinstance(target, Follow):
                await workflows.follow(target.following)
            elif isinstance(target, Unfollow):
                await workflows.unfollow(delivery.agent_id, target.call_key)
            else:
                try:
                    await workflows.reply(target, delivery.body, delivery.id)
                except RPCError as error:
                    if error.status not in _HOPELESS:
                        raise
                    if not target.may_be_gone:
                        await self._give_up(delivery, f"reply to workflow {target.workflow_id}", error.message)
                        return
        async with self._database.connection() as conn:
            await outbox.remove(conn, delivery)

    async def _post(self, delivery: Delivery, target: Webhook, seconds: float) -> None:
        settings, attempt = self._runtime.settings, await self._request(delivery, target, seconds)
        gap = backoff(delivery.attempts + 1, settings.retry_first_seconds, LONGEST_WEBHOOK_GAP)
        out_of_time = (now() - delivery.created_at).total_seconds() > settings.webhook_retry_seconds
        hopeless = out_of_time or attempt.status_code == httpx2.codes.GONE
        async with self._database.connection() as conn:
            if "type" not in delivery.body:  # The operator's webhook is not the run's.
                await runs.change(conn, delivery.body["run_id"], webhook_attempt=attempt)
            if not attempt.error:
                await outbox.remove(conn, delivery)
            elif not hopeless:
                await outbox.postpone(conn, delivery, timedelta(seconds=gap))
        if attempt.error and hopeless:
            cause = f"{attempt.error} Gave up after {delivery.attempts} attempts."
            await self._give_up(delivery, f"webhook of {delivery.body['run_id']}", cause)

    async def _request(self, delivery: Delivery, target: Webhook, seconds: float) -> WebhookAttempt:
        attempt, body = WebhookAttempt(sent_at=now()), to_json_text(delivery.body)
        try:
            async with self._database.connection() as conn:
                secret = await secrets.webhook_secret(conn, self._runtime.vault, delivery.tenant_id)
            headers = {
                "content-type": "application/json",
                "webhook-id": delivery.id,
                "webhook-timestamp": str(int(attempt.sent_at.timestamp())),
                "webhook-signature": Signer(secret).sign(delivery.id, attempt.sent_at, body),
            }
            async with (
                asyncio.timeout(seconds),
                checked_client(self._runtime.settings.private_hosts, timeout=None) as client,
                client.stream("POST", target.url, content=body, headers=headers) as answer,
            ):
                error = None if answer.is_success else f"The receiver answered {answer.status_code}."
                return attempt.but(status_code=answer.status_code, error=error)
        except Refusal as refusal:
            return attempt.but(error=str(refusal))
        except (httpx2.HTTPError, TimeoutError) as error:
            return attempt.but(error=f"The receiver could not be reached ({type(error).__name__}).")

    async def _give_up(self, delivery: Delivery, what: str, cause: str) -> None:
        log.warning("a delivery was given up", agent=delivery.agent_id, run=delivery.body["run_id"])
        async with self._database.transaction() as conn:
            await refusals.record(conn, Refused(agent_id=delivery.agent_id, what=what, reason=cause))
            await outbox.remove(conn, delivery)
