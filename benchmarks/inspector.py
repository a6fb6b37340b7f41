"""How the inspector opens with 10,000 agents, and on a job of 5,000 steps, against a small fleet and a short job.

The agents and steps are copies in SQL of real ones. With a path, it also saves the README's picture there.
"""

import shutil
import sys
import time
from pathlib import Path
from statistics import median

import httpx2
from harness import report
from playwright.sync_api import sync_playwright

from perdure.testing import Call, Fault, ScriptedModel, Server

sys.path.append(str(Path(__file__).parent.parent))
from tests.inspector.conftest import QUIET
from tests.support.helpers import eventually, sql

AGENTS, STEPS = 10_000, 5_000
GATE = [{"type": "requires_approval", "tool_name": "memory_insert"}]


def copy(server, table, row_id, count, **changed):
    """`changed` has SQL for some columns, in which `n` counts the copies."""
    listed = "SELECT column_name FROM information_schema.columns WHERE table_name = %s AND is_identity = 'NO'"
    names = [name for (name,) in sql(server, listed + " AND is_generated = 'NEVER'", table)]
    columns, values = (
        ", ".join(f'"{name}"' for name in names),
        ", ".join(changed.get(name, f'"{name}"') for name in names),
    )
    sql(
        server,
        f"INSERT INTO {table} ({columns}) SELECT {values} FROM {table}, generate_series(1, {count}) n WHERE id = %s",
        row_id,
    )
    sql(server, f"ANALYZE {table}")


def an_incident(http, model):
    """Returns an agent that has answered."""

    def agent(name, *steps, **fields):
        script = model.script(*steps, provider="anthropic")
        human = [{"label": "human", "value": ""}]
        made = http.post(
            "/agents/", json={"name": name, "model": script.handle, "memory_blocks": human, **fields}
        ).json()
        http.post(f"/agents/{made['id']}/messages/async", json={"input": "Go on."})
        return made["id"]

    for system, rollout in (("Be kind.", 1), ("Be brief.", 0.1)):
        http.put(
            "/templates/support", json={"agent": {"model": model.script().handle, "system": system}, "rollout": rollout}
        )
    agent("refunds", Call("memory_insert", {"label": "human", "new_string": "Wants a refund"}), tool_rules=GATE)
    agent("billing", Fault(401, "The API key has been revoked."))
    agent("research", "Done.", budget={"per_day": 0.0007})
    fine = agent("on-call", "Done.")
    eventually(lambda: not http.get("/runs/", params={"active": True}).json())
    http.post(f"/agents/{fine}/pause")
    return fine


def seconds_until(page, url, selector, opener=None):
    def once():
        page.goto("about:blank")
        started = time.monotonic()
        page.goto(url)
        if opener:
            page.locator(opener).first.click()
        page.locator(selector).first.wait_for()
        return time.monotonic() - started

    return median(once() for _ in range(5))


def main(picture=None):
    prices = {"PERDURE_PRICES": '{"anthropic/*": {"input": 3, "output": 15}}'}
    with ScriptedModel() as model, Server(model, prices) as server, sync_playwright() as playwright:
        http = httpx2.Client(base_url=f"{server.url}/v1", timeout=60)
        agent = an_incident(http, model)
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=QUIET)
        page = browser.new_page(viewport={"width": 1400, "height": 860})

        def measured():
            home = seconds_until(page, server.url, ".frame:has(.list a):has(.attention):has(.template)")
            return home, seconds_until(page, f"{server.url}/#/{agent}/runs", ".step", ".panel summary")

        small = measured()
        if picture:
            page.goto(server.url)
            page.locator(".template table").wait_for()
            page.locator(".failure").wait_for()
            page.screenshot(path=picture)
        new_id = "'agent-' || md5(n::text)::uuid"
        copy(
            server,
            "agents",
            agent,
            AGENTS,
            id=new_id,
            name="'copy ' || n",
            paused_at="CASE WHEN mod(n, 10) = 0 THEN now() END",
        )
        copy(server, "conversations", agent, AGENTS, id=new_id, agent_id=new_id, snapshot_id="NULL")
        sql(server, "INSERT INTO corpora (key, agent_id) SELECT id, id FROM agents ON CONFLICT DO NOTHING")
        without_space = "FROM corpora WHERE key = agent_id AND id NOT IN (SELECT corpus_id FROM spaces)"
        sql(server, f"INSERT INTO spaces (corpus_id, model) SELECT id, 'openai/scripted-embedding-256' {without_space}")
        ((step,),) = sql(server, "SELECT id FROM steps WHERE agent_id = %s", agent)
        copy(server, "steps", step, STEPS, id="'step-' || md5(n::text)::uuid", number="n")
        large = measured()
    print(f"the first page: {small[0]:.2f} s, then {large[0]:.2f} s; a job: {small[1]:.2f} s, then {large[1]:.2f} s")
    report(
        ("the first page with 10,000 agents", large[0] / small[0], 2, "x"),
        ("a job of 5,000 steps", large[1] / small[1], 2, "x"),
    )


if __name__ == "__main__":
    main(*sys.argv[1:])
