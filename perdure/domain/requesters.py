"""Who a turn is for: what its tools are told, and its model never is."""

from typing import Annotated

from pydantic import Field

from perdure.domain.base import Json, Record, at_most_bytes

MAX_CONTEXT_BYTES = 16 * 1024
MAX_SECRETS_BYTES = 64 * 1024

SecretName = Annotated[str, Field(pattern=r"^[A-Za-z_][A-Za-z0-9_]{0,255}$")]
RequestContext = Annotated[Json, at_most_bytes(MAX_CONTEXT_BYTES)]
RequestSecrets = Annotated[dict[SecretName, str], at_most_bytes(MAX_SECRETS_BYTES)]


class Requester(Record):
    """Kept with a run until its turn ends, and no longer."""

    sender: str | None = None
    context: Json | None = None
    sealed_secrets: str | None = None

    def renewed_by(self, answer: "Requester | None") -> "Requester":
        """The answer to a pause can bring a fresh token."""
        return self.but(**answer.model_dump(exclude_none=True)) if answer else self
