"""`perdure mcp`: one agent's memory and messaging, for any MCP client."""

from typing import Any, Literal
from urllib.parse import quote

from mcp.server import MCPServer
from mcp.server.mcpserver.exceptions import ToolError
from mcp.types import ToolAnnotations
from typing_extensions import TypedDict

from perdure.cli import waits
from perdure.cli.client import Client
from perdure.domain.base import Json
from perdure.starter.types import PerdureError

_READS = ToolAnnotations(read_only_hint=True)


class Said(TypedDict):
    """One message of a transcript."""

    role: Literal["user", "assistant"]
    content: str


def serve_agent(client: Client, agent: Json) -> None:
    server = MCPServer(
        "perdure",
        instructions=f"The lasting memory of the agent {agent['name']}, and a way to talk to it.",
        log_level="WARNING",
    )
    own = f"/agents/{agent['id']}"

    def ask(method: str, path: str, **options: Any) -> Any:
        try:
            return client.request(method, path, **options)
        except PerdureError as error:
            raise ToolError(str(error)) from None

    @server.tool()
    def send_message(text: str) -> str:
        """Send the agent a message, and get its reply."""
        with waits.explained(client, agent["id"]):
            turn = ask("POST", f"{own}/messages", body={"input": text})
        said = [message["content"] for message in turn["messages"] if message["message_type"] == "assistant_message"]
        reason = turn["stop_reason"]["stop_reason"]
        return "\n\n".join(said + ([] if reason == "end_turn" else [f"[The turn ended with {reason}.]"]))

    @server.tool(annotations=_READS)
    def read_memory() -> Json:
        """Read what the agent always has in view: its blocks, and the facts that hold now."""
        blocks = [_some(block, "label", "description", "value", "version") for block in ask("GET", own)["blocks"]]
        return {
            "blocks": blocks,
            "facts": [
                _some(fact, "subject", "predicate", "object", "valid_from") for fact in ask("GET", f"{own}/facts")
            ],
        }

    @server.tool(annotations=_READS)
    def recall(query: str = "", max_tokens: int = 2_000) -> str:
        """Get what is remembered about a question: blocks, facts, and the best past messages and notes."""
        return str(ask("GET", f"{own}/recall", query={"query": query, "max_tokens": max_tokens})["text"])

    @server.tool()
    def remember(messages: list[Said], wait_seconds: float = 0, key: str | None = None) -> Json:
        """Store a part of your own conversation, and have facts learned from it. With one key, it counts once."""
        stored = ask("POST", f"{own}/remember", body={"messages": messages, "wait_seconds": wait_seconds, "key": key})
        return _some(stored, "status", "error") | {"writes": [w for each in stored["passes"] for w in each["writes"]]}

    @server.tool()
    def write_block(label: str, value: str, version: int) -> str:
        """Replace a block's text. Give the version that you read, so that you undo nobody's later change."""
        route = f"{own}/core-memory/blocks/{quote(label, safe='').replace('.', '%2E')}"
        if ask("GET", route)["read_only"]:
            raise ToolError(f"The block {label} is read-only.")
        return f"It is at version {ask('PATCH', route, body={'value': value, 'if_version': version})['version']}."

    @server.tool(annotations=_READS)
    def search_messages(query: str, limit: int = 10) -> list[Json]:
        """Search all that the agent has ever said or been told."""
        found = ask("POST", "/messages/search", body={"agent_id": agent["id"], "query": query, "limit": limit})
        return [_some(hit, "created_at", "message_type", "name", "content") for hit in found]

    @server.tool(annotations=_READS)
    def search_notes(query: str, limit: int = 10) -> list[Json]:
        """Search the agent's archival memory."""
        return list(ask("GET", f"{own}/archival-memory/search", query={"query": query, "top_k": limit})["results"])

    @server.tool()
    def add_note(text: str, tags: list[str] | None = None) -> str:
        """Store a self-contained note in the agent's archival memory."""
        return f"Stored as {ask('POST', f'{own}/archival-memory', body={'text': text, 'tags': tags})[0]['id']}."

    @server.tool()
    def assert_fact(
        subject: str, predicate: str, object: str, valid_from: str | None = None, replaces: bool = False
    ) -> Json:
        """Record a fact. Other values of that subject and predicate stay true, unless this one `replaces` them."""
        fact = {"subject": subject, "predicate": predicate, "object": object, "valid_from": valid_from}
        return dict(ask("POST", f"{own}/facts", body=fact | {"replaces": replaces}))

    server.run()


def _some(item: Json, *names: str) -> Json:
    return {name: item[name] for name in names}
