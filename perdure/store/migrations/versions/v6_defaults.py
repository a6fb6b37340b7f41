"""Safe defaults for turns, keys and tools."""

revision = "6"
down_revision = "5"


def upgrade() -> None:
    pass
