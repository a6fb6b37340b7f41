"""What is asked of a conversation, by whatever way it came."""

import json
from collections.abc import Sequence

from pydantic import Field

from perdure.domain.base import Record
from perdure.domain.ids import digest, new_id
from perdure.domain.runs.busy import IfBusy
from perdure.domain.runs.messages import Message
from perdure.domain.runs.protocol import ConversationRef
from perdure.domain.runs.reports import Listener
from perdure.domain.runs.requesters import Audience, Requester
from perdure.domain.runs.runs import Run, RunKind, RunOptions, RunPlan


class Submission(Record):
    """A run that is yet to be stored, with its input."""

    tenant_id: str
    to: ConversationRef
    said: list[Message] = Field(default_factory=list)
    preamble: list[Message] = Field(default_factory=list)  # It goes first, and makes no request different.
    kind: RunKind = RunKind.TURN
    options: RunOptions = RunOptions()
    requester: Requester | None = None
    listeners: list[Listener] = Field(default_factory=list)
    idempotency_key: str | None = None
    may_be_resent: bool = False  # It has come from outside.
    plan: RunPlan | None = None  # In place of the one that its claim would pin.
    # These are as on a run.
    if_busy: IfBusy = IfBusy.QUEUE
    turn_id: str | None = None
    traceparent: str | None = None
    origin_id: str | None = None
    hops: int = 0
    template: str | None = None
    template_version: int | None = None

    @property
    def request_hash(self) -> str | None:
        """Tells a request that is sent again from another. Secrets are left out, since a retry may bring fresh ones."""
        if not self.may_be_resent:
            return None
        options, requester = self.options, self.requester
        said = [(message.role, message.parts, message.name, message.sender_id) for message in self.said]
        context = requester and requester.context and json.dumps(requester.context, sort_keys=True)
        for_customer = options.audience is Audience.CUSTOMER
        # Only if given, so that the hashes which are stored still match.
        more = filter(None, [context, options.format, for_customer, options.aside_of, not options.respond])
        return digest(self.kind, said, options.instructions, options.model and options.model.handle, *more)[:32]

    def as_run(self) -> Run:
        run_id = new_id("run")
        fields = dict(self) | dict(self.to) | {"turn_id": self.turn_id or run_id, "request_hash": self.request_hash}
        return Run(id=run_id, **fields)


# What a run passes on to the next one of its turn.
OF_THE_TURN = {"tenant_id", "turn_id", "traceparent", "origin_id", "hops"}


def stored_key(keys: Sequence[str]) -> str:
    return digest(keys)[:32]
