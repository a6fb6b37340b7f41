"""Who a turn is for: what its tools are told, and its model never is."""

import json
from enum import StrEnum
from typing import Annotated

from pydantic import Field

from perdure.domain.base import Json, Record, at_most_bytes
from perdure.domain.ids import digest
from perdure.domain.runs.limits import Budget

MAX_CONTEXT_BYTES = 16 * 1024
MAX_SECRETS_BYTES = 64 * 1024

SecretName = Annotated[str, Field(pattern=r"^[A-Za-z_][A-Za-z0-9_]{0,255}$")]
RequestContext = Annotated[Json, at_most_bytes(MAX_CONTEXT_BYTES)]
RequestSecrets = Annotated[dict[SecretName, str], at_most_bytes(MAX_SECRETS_BYTES)]


class Audience(StrEnum):
    """Who a turn is made for. A talk key is shown only the customer's."""

    CUSTOMER = "customer"
    INTERNAL = "internal"


class Allowance(Record):
    """What a talk key's turns may use, with all that they set off."""

    holder: str  # The same for all talk keys of one agent and sender, so that logging in again starts no new count.
    tokens_per_day: int  # 0 is no limit.
    key_id: str | None = None
    customer: str | None = None
    budget: Budget | None = None


class Requester(Record):
    """Kept with a run until its turn ends. One that fails or is cancelled keeps all but the secrets, for a retry."""

    sender: str | None = None
    context: Json | None = None
    sealed_secrets: str | None = None
    secrets_digest: str | None = None  # Keyed. The same secrets are sealed differently each time.

    def without_secrets(self) -> "Requester":
        """The digest stays, and says that there were some."""
        return self.but(
            sealed_secrets=None,
            secrets_digest=self.secrets_digest or (self.sealed_secrets and digest(self.sealed_secrets)),
        )

    def renewed_by(self, answer: "Requester | None") -> "Requester":
        """The answer to a pause can bring a fresh token."""
        return self.but(**answer.model_dump(exclude_none=True)) if answer else self


def caller_digest(requester: Requester | None, audience: Audience) -> str:
    """The same for two turns only if their tools would act in the same name, with the same powers."""
    requester = requester or Requester()
    context = json.dumps(requester.context or {}, sort_keys=True)
    return digest(audience, requester.sender, context, requester.secrets_digest or requester.sealed_secrets)[:32]
