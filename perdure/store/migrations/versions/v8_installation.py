"""What ties an installation to its database."""

revision = "8"
down_revision = "7"


def upgrade() -> None:
    pass
