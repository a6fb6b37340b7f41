"""Gives the rows of the first format what later ones have, so that no code needs to tell them apart."""

import sqlalchemy as sa
from alembic import op

revision = "10"
down_revision = "9"

_TOKENS = ", ".join(
    f"least(greatest(coalesce(sum((s.usage ->> '{kind}_tokens')::numeric), 0), 0), 1e12)"
    for kind in ("prompt", "cached", "cache_write", "completion")
)
# The cost is left unknown, and a report then prices the tokens. A run's ending goes with its first step's model.
_COUNT_RUNS = f"""
INSERT INTO usage (
    run_id, model, tenant_id, agent_id, created_at, template, template_version, tags, runs, failed_runs, seconds,
    steps, prompt_tokens, cached_tokens, cache_write_tokens, completion_tokens, cost
)
SELECT r.id, coalesce(s.model, a.model ->> 'handle'), r.tenant_id, payer.id, r.created_at, r.template,
    r.template_version, payer.tags, ending.counts::int, (ending.counts AND r.status = 'failed')::int,
    CASE WHEN ending.counts THEN coalesce(extract(epoch FROM r.completed_at - r.started_at), 0) ELSE 0 END,
    count(*) FILTER (WHERE s.kind = 'reply' AND s.status = 'success'), {_TOKENS},
    CASE WHEN coalesce(sum((s.usage ->> 'prompt_tokens')::numeric + (s.usage ->> 'completion_tokens')::numeric), 0) = 0
        THEN 0 END
FROM runs r
    JOIN agents a ON a.id = r.agent_id
    JOIN agents payer ON payer.id = coalesce(a.serves_id, a.id)
    LEFT JOIN steps s ON s.run_id = r.id
    CROSS JOIN LATERAL (
        SELECT r.kind = 'turn' AND r.completed_at IS NOT NULL AND (r.started_at IS NOT NULL OR r.status = 'failed')
            AND s.model IS NOT DISTINCT FROM (SELECT model FROM steps WHERE run_id = r.id ORDER BY ordinal LIMIT 1)
            AS counts
    ) AS ending
WHERE NOT r.counted AND (s.id IS NOT NULL OR ending.counts)
GROUP BY r.id, a.id, payer.id, s.model, ending.counts
"""
_FORKS = """
SELECT fork.id, coalesce(source.serves_id, source.id)
FROM agents fork JOIN steps ON steps.id = fork.metadata ->> 'forked_from'
    JOIN agents source ON source.id = steps.agent_id AND source.tenant_id = fork.tenant_id
ORDER BY fork.ordinal
"""
_INHERIT = """
UPDATE agents SET ancestors = ARRAY(
    SELECT DISTINCT unnest(agents.ancestors || source.ancestors || source.id)
) FROM agents source WHERE agents.id = :fork AND source.id = :source
"""


def upgrade() -> None:
    count_old_runs()
    give_forks_their_ancestors()


def count_old_runs() -> None:
    op.execute("DELETE FROM usage WHERE run_id IN (SELECT id FROM runs WHERE NOT counted)")
    op.execute(_COUNT_RUNS)


def give_forks_their_ancestors() -> None:
    connection = op.get_bind()
    for fork, source in connection.execute(sa.text(_FORKS)).all():
        connection.execute(sa.text(_INHERIT), {"fork": fork, "source": source})
