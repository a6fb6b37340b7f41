"""The tables, by subject. A test holds the migrations equal to them."""

from perdure.store.db.schema.agent_tables import (
    agent_secrets,
    agent_tools,
    agents,
    kept_gates,
    mcp_servers,
    template_versions,
    templates,
    tool_revisions,
    tools,
)
from perdure.store.db.schema.columns import UNFINISHED, metadata
from perdure.store.db.schema.erasure_tables import erasure_jobs, erasures, leftovers
from perdure.store.db.schema.memory_tables import (
    agent_archives,
    agent_blocks,
    agent_skills,
    archives,
    block_revisions,
    blocks,
    claims,
    fact_ledgers,
    facts,
    file_pages,
    files,
    kept_restrictions,
    many_valued,
    open_files,
    passages,
    reflections,
    single_valued,
    skill_revisions,
    skills,
    uploads,
)
from perdure.store.db.schema.run_tables import (
    WAITING,
    calls,
    conversations,
    daily_costs,
    events,
    inner_calls,
    messages,
    outbox,
    previews,
    refusals,
    runs,
    scratch_files,
    snapshots,
    spending,
    steps,
    talk_spending,
    usage,
    verdicts,
    waits,
)
from perdure.store.db.schema.search_tables import corpora, entries, postings, spaces, vectors
from perdure.store.db.schema.tenant_tables import (
    api_keys,
    audit,
    provider_shares,
    signal_receipts,
    sweep_leases,
    tenant_providers,
    tenants,
    tombstones,
)
