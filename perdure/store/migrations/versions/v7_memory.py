"""Safe defaults for memory."""

revision = "7"
down_revision = "6"


def upgrade() -> None:
    pass
