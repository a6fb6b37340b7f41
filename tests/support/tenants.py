"""Two tenants, each with one of everything, on a server of their own."""

import json
import re

import httpx2

from perdure.store.db.schema import metadata
from perdure.testing import Call, Server
from tests.support import forked
from tests.support.helpers import NO_ANTHROPIC, QUICK, eventually, sql
from tests.support.mcp_configs import configured

SAY = {"messages": [{"role": "user", "content": "Hi"}]}
SCHEDULE = {**SAY, "schedule": {"type": "recurring", "cron_expression": "0 0 1 1 *"}}
SHOP = "https://shop.example"
FACT = {"subject": "a", "predicate": "b", "object": "c"}
MCP = {"mcp_server_type": "streamable_http", "server_url": "http://127.0.0.1:1/mcp"}
# What a route needs in its body to get past validation.
BODIES = {
    r"POST /agents/.*/messages(/stream|/async|/import)?|POST /conversations/.*/messages": SAY,
    r"POST /chat/completions": SAY,
    r"POST /responses": {"input": "Hi"},
    r"POST .*/schedule": SCHEDULE,
    r"POST /blocks/": {"label": "x", "value": "x"},
    r"POST .*/restore": {"version": 1},
    r"POST .*/(archival-memory|passages)": {"text": "x"},
    r"POST .*/passages/batch": {"passages": [{"text": "x"}]},
    r"POST .*/facts": FACT,
    r"PUT .*/predicates": {"predicate": "b", "many": True},
    r"POST .*/search": {"query": "mark"},
    r"PATCH /groups/.*": {"manager_config": {"manager_type": "sleeptime", "sleeptime_agent_frequency": 2}},
    r"PATCH .*/approval/.*": {"requires_approval": True},
    r"POST .*/erase": {"before": "2100-01-01"},
    r"PUT .*/skills/.*": {"files": {"SKILL.md": "---\nname: a\ndescription: b\n---"}},
    r"POST .*/remember": SAY,
    r"PATCH /keys/.*": {"budget": {"per_day": 1}},
    r"POST /runs/.*/answer": {"text": "x", "name": "x"},
    r"POST /runs/retry": {"stop_reason": "error"},
    r"POST /call.*/progress": {"text": "x"},
    r"POST .*/ui": {"id": "x", "messages": [{"id": "m", "role": "user", "parts": [{"type": "text", "text": "Hi"}]}]},
    r"PUT /providers/.*": {"api_key": "x"},
    r"POST /keys/": {"access": "talk"},
    r"POST /runs/.*/secrets": {"idempotency_key": "call-1"},
    r"PUT /runs/.*/files": {"idempotency_key": "call-1", "files": []},
    r"POST /approvals/.*": {"approve": True},
    r"PATCH /mcp-servers/[^/]*": {"config": MCP},
    r"PATCH .*/feedback": {"feedback": "positive"},
    r"PATCH (/blocks/[^/]*|.*/blocks/\{label\})": {"value": "Overwritten"},
}


def keys(server, *arguments):
    return forked.run(["keys", *arguments, "--data-dir", server.data_dir], server.environment)


def own_server(model, **settings):
    return Server(
        model,
        QUICK
        | NO_ANTHROPIC
        | {
            "PERDURE_PRIVATE_HOSTS": "127.0.0.1",
            "UV_OFFLINE": "true",
            "PERDURE_ALLOWED_ORIGINS": "HTTPS://shop.example:443/",
        }
        | settings,
    )


class Tenant:
    """Has one of everything, each with its mark in it."""

    def __init__(self, server, model, name, mcp):
        self.key = json.loads(keys(server, "create", "--tenant", name, "--json").stdout)
        self.http = httpx2.Client(
            base_url=f"{server.url}/v1", headers={"authorization": f"Bearer {self.key['key']}"}, timeout=60
        )
        eventually(lambda: httpx2.get(f"{server.url}/v1/agents/").status_code == 401)
        self.mark, self.script = f"mark{name}", model.script()
        mark, post = self.mark, self.post
        tool = post("/tools/", source_code=f"def gated():\n    '{mark}'", default_requires_approval=True)["id"]
        block, archive = post("/blocks/", label="human", value=mark)["id"], post("/archives/", name=mark)["id"]
        folder = post("/folders/", name=mark)["id"]
        file = self.http.post(f"/folders/{folder}/upload", files={"file": (f"{mark}.txt", mark)}).json()["id"]
        own = {"block_ids": [block], "folder_ids": [folder], "tool_ids": [tool], "tags": ["team", mark], "key": "same"}
        agent = post("/agents/", name=mark, model=self.script.handle, **own, enable_sleeptime=True)["id"]
        self.http.patch(f"/agents/{agent}/archives/attach/{archive}").raise_for_status()
        self.script.add(mark, Call("gated"))
        (reply,) = post(f"/agents/{agent}/messages", input=mark)["messages"]
        (paused,) = post(f"/agents/{agent}/messages", input=mark)["messages"]
        self.http.put(
            f"/templates/{mark}", json={"agent": {"model": self.script.handle, "system": mark}}
        ).raise_for_status()
        self.http.put(f"/providers/{mark}", json={"api_key": mark, "base_url": model.url}).raise_for_status()
        self.ids = {
            "agent_id": agent,
            "approval_id": self.http.get("/approvals/").json()[0]["id"],
            "archive_id": archive,
            "block_id": block,
            "conversation_id": post(f"/conversations/?agent_id={agent}", summary=mark)["id"],
            "erasure_id": post(f"/agents/{agent}/erase", before="2000-01-01")["id"],
            "fact_id": post(f"/agents/{agent}/facts", **FACT | {"object": mark})["id"],
            "file_id": file,
            "folder_id": folder,
            "group_id": agent.replace("agent", "group"),
            "idempotency_key": self.http.get(f"/steps/{paused['step_id']}").json()["calls"][0]["idempotency_key"],
            "key_id": post("/keys/", access="talk", agent_id=agent)["id"],
            "message_id": reply["id"],
            "passage_id": post(f"/archives/{archive}/passages", text=mark)["id"],
            "run_id": reply["run_id"],
            "schedule_id": post(f"/agents/{agent}/schedule", **SCHEDULE)["id"],
            "server_id": post("/mcp-servers/", server_name=mark, config=mcp)["id"],
            "skill_id": post("/skills/", files={"SKILL.md": f"---\nname: a\ndescription: {mark}\n---"})["id"],
            "source_id": folder,
            "step_id": reply["step_id"],
            "tool_id": tool,
        }
        self.ids["chat_id"] = self.ids["conversation_id"]

    def post(self, path, **body):
        answer = self.http.post(path, json=body)
        assert answer.is_success, answer.text
        return answer.json()

    def rows(self, server):
        """Every row with one of its ids in a column, but for what workers change by themselves."""
        mentions = f"[(,]({'|'.join(self.ids.values())})[,)]"
        tables = [name for name in metadata.tables if name not in ("outbox", "reflections", "events", "audit")]
        every = " UNION ALL ".join(f"SELECT '{name}', t::text FROM {name} t" for name in tables)
        return set(sql(server, f"SELECT * FROM ({every}) AS every (name, row) WHERE row ~ %s", mentions))


def two_tenants(server, model):
    with configured("streamable_http") as mcp:
        made = [Tenant(server, model, name, mcp) for name in ("ours", "theirs")]
    behind = [
        "spaces WHERE embedded_until < size",
        "conversations WHERE indexed_until < next_position",
        "files WHERE status <> 'completed'",
    ]
    eventually(lambda: not any(sql(server, f"SELECT 1 FROM {rows}") for rows in behind))
    return made


def operations(server):
    """Each route, with the names of the ids in its path, its query and its body."""
    document = httpx2.get(f"{server.url}/openapi.json").json()

    def id_fields(schema):
        if "$ref" in schema:
            return id_fields(document["components"]["schemas"][schema["$ref"].rpartition("/")[2]])
        return [*schema.get("properties", ()), *(n for each in schema.get("anyOf", ()) for n in id_fields(each))]

    for path, methods in document["paths"].items():
        for method, operation in methods.items():
            body = operation.get("requestBody", {}).get("content", {}).get("application/json", {}).get("schema", {})
            named = [(each["in"], each["name"]) for each in operation.get("parameters", ())]
            named += [("body", name) for name in id_fields(body)]
            if path.startswith("/v1"):
                yield (
                    method.upper(),
                    path[3:],
                    [each for each in named if re.search(r"_ids?$", each[1]) or each == ("path", "idempotency_key")],
                )


def own_requests(server, tenant):
    """For each route, a request about the tenant's own things."""
    for method, path, _ in operations(server):
        if path.startswith(("/callbacks/", "/sign-in")):
            continue
        body = next((body for route, body in BODIES.items() if re.fullmatch(route, f"{method} {path}")), {})
        url = path.format(**tenant.ids, label="human", tool_name="gated", number=0, name=tenant.mark)
        yield f"{method} {path}", {"method": method, "url": url, **({} if method == "GET" else {"json": body})}
