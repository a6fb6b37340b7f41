"""How an MCP server is reached."""

from collections.abc import Mapping
from contextlib import suppress
from functools import partial
from typing import Literal

from pydantic import Field

from perdure.domain.base import Json, Record
from perdure.domain.errors import BadArguments
from perdure.domain.ids import new_id
from perdure.domain.tools import placeholders

Transport = Literal["streamable_http", "sse", "stdio"]


class McpConnection(Record):
    """Stored encrypted as a whole, since any part may hold a credential."""

    transport: Transport
    url: str = ""
    auth_header: str | None = None
    auth_token: str | None = None
    headers: dict[str, str] = Field(default_factory=dict)
    command: str = ""
    args: list[str] = Field(default_factory=list)
    env: dict[str, str] = Field(default_factory=dict)
    hidden: dict[str, str] | None = Field(None, exclude=True)  # Its secrets, once it has been filled.

    @property
    def has_placeholders(self) -> bool:
        return any(map(placeholders.are_in, (self.auth_token or "", *self.headers.values(), *self.env.values())))

    def filled(self, secrets: Mapping[str, str], context: Json | None) -> "McpConnection":
        """The connection for one call. Raises BadArguments if a placeholder has no value."""
        fill = partial(placeholders.fill, secrets=secrets, context=context or {})
        return self.but(
            auth_token=self.auth_token and fill(self.auth_token),
            headers={name: fill(value) for name, value in self.headers.items()},
            env={name: fill(value) for name, value in self.env.items()},
            hidden={**self.secrets(), **secrets},
        )

    def for_listing(self) -> "McpConnection":
        """With its placeholders' defaults, and without what has none."""

        def defaults(values: Mapping[str, str]) -> dict[str, str]:
            found = {}
            for name, value in values.items():
                with suppress(BadArguments):
                    found[name] = placeholders.fill(value, {}, {})
            return found

        token = defaults({"": self.auth_token or ""}).get("")
        return self.but(auth_token=token, headers=defaults(self.headers), env=defaults(self.env))

    def secrets(self) -> dict[str, str]:
        if self.hidden is not None:
            return self.hidden
        sent = {**self.headers, **({"token": self.auth_token} if self.auth_token else {})}
        # Without "Bearer" and the like, so that the credential is found on its own too.
        credentials = {name: placeholders.with_defaults(value).rpartition(" ")[2] for name, value in sent.items()}
        return {name: placeholders.with_defaults(value) for name, value in self.env.items()} | credentials


class McpServer(Record):
    """A server whose tools agents can call."""

    id: str = Field(default_factory=lambda: new_id("mcp_server"))
    name: str
    connection: McpConnection
