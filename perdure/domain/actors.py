"""Who really does something, whatever name they give."""

from pydantic import Field

from perdure.domain.base import Record


class Actor(Record):
    """A key, a person who has signed in, or a way in that names nobody."""

    id: str
    groups: list[str] = Field(default_factory=list)
    is_proven: bool = False  # It has shown a key or a token of its own.
    through_temporal: bool = False  # Which tells a worker nothing of who has sent a signal or an operation.
    may_approve: bool = True

    @classmethod
    def of_tool(cls, agent_id: str) -> "Actor":
        return cls(id=f"tool:{agent_id}")

    @classmethod
    def of_nexus(cls, endpoint: str) -> "Actor":
        return cls(id=f"nexus:{endpoint}", through_temporal=True)


LOCAL = Actor(id="local")  # On a server that has no key.
STATIC_KEY = Actor(id="PERDURE_API_KEY", is_proven=True)
SIGNAL = Actor(id="signal", through_temporal=True)
CALLBACK = Actor(id="callback")
OPERATOR = Actor(id="operator")  # A command that goes straight to the database.
PERDURE = Actor(id="perdure")  # An expiry or a cancel.
