"""Adds who a message is for and the limit of a talk key, and closes the requests that were left unfinished."""

import json

import sqlalchemy as sa
from alembic import op

revision = "6"
down_revision = "5"

_NOTICE = (
    "That request was not finished, and is closed. Some of its calls may have run. "
    "Do not carry it out or go on with it, unless a later message asks you to."
)
# Conversations at rest whose last turns ended unfinished, with the position at which those began.
_FIND_UNFINISHED = """
CREATE TEMPORARY TABLE unfinished ON COMMIT DROP AS
SELECT id, next_position, (
    SELECT min(m.position) FROM messages m JOIN runs r ON r.id = m.run_id
    WHERE m.conversation_id = c.id AND r.kind = 'turn' AND m.position > coalesce((
        SELECT m.position FROM messages m JOIN runs r ON r.id = m.run_id
        WHERE m.conversation_id = c.id AND r.kind = 'turn' AND r.stop_reason IN ('end_turn', 'tool_rule')
        ORDER BY m.position DESC LIMIT 1
    ), 0)
) AS first
FROM conversations c
WHERE paused_run_id IS NULL AND side IS NULL AND ("window" ->> 'start')::int < next_position
  AND id IN (SELECT conversation_id FROM runs WHERE status IN ('failed', 'cancelled') OR stop_reason = 'max_steps')
  AND id NOT IN (SELECT conversation_id FROM runs WHERE status = 'running')
"""
# Who made them is no longer known, so they are left out of every caller's prompt.
_CLOSE_THEM = """
WITH moved AS (
    UPDATE conversations c SET next_position = c.next_position + 1 FROM unfinished u
    WHERE c.id = u.id AND c.next_position = u.next_position AND u.first IS NOT NULL
    RETURNING c.agent_id, c.id, u.next_position, u.first
)
INSERT INTO messages (
    id, agent_id, conversation_id, position, role, parts, closing,
    tokens, reasoning_tokens, monologue, rejected, awaited, cites
)
SELECT 'message-' || gen_random_uuid(), agent_id, id, next_position, 'notice', CAST(:parts AS json),
    json_build_object('first', first, 'caller', ''), 85, 0, false, false, false, '{}'
FROM moved
"""


def upgrade() -> None:
    op.execute(_FIND_UNFINISHED)  # First: it takes longest, and until a table is altered nobody waits for us.
    op.add_column("messages", sa.Column("closing", sa.JSON()))
    op.add_column("messages", sa.Column("audience", sa.Text()))
    op.add_column("entries", sa.Column("audience", sa.Text()))
    op.add_column("api_keys", sa.Column("tokens_per_day", sa.BigInteger(), server_default="5000000", nullable=False))
    op.create_table(
        "talk_spending",
        sa.Column("holder", sa.Text(), primary_key=True),
        sa.Column("day", sa.Date(), nullable=False),
        sa.Column("tokens", sa.BigInteger(), nullable=False),
    )
    op.execute(sa.text(_CLOSE_THEM).bindparams(parts=json.dumps([{"kind": "text", "text": _NOTICE}])))
