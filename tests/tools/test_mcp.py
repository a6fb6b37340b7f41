import socket
from concurrent.futures import ThreadPoolExecutor

import letta_client
import pytest

from perdure.testing import Answer, Call
from tests.support.helpers import results, said, sql
from tests.support.mcp_configs import TOKEN, configured


@pytest.mark.parametrize("transport", ["streamable_http", "stdio", "sse"])
def test_an_agent_uses_a_real_server_s_tools_and_outlives_it(make_agent, letta, server, transport):
    with configured(transport) as config:
        created = letta.mcp_servers.create(server_name=transport, config=config)
        add, whoami, long, clash = listed = letta.mcp_servers.tools.list(created.id)
        assert (add.name, add.idempotent, whoami.idempotent, len(long.name)) == ("add", True, False, 64)
        assert (clash.name, whoami.json_schema["parameters"]["properties"]) == (f"{transport}_memory_insert", {})
        calls = [Call("add", {"a": 1, "b": 2}), Call("add", {"a": "one"}), Call("whoami"), Call(long.name)]
        agent = make_agent(Answer(calls=calls), tool_ids=[tool.id for tool in listed])
        added, refused, identity, failed = results(agent.send())
        assert (added.tool_return, "Wrong arguments" in refused.tool_return, failed.status) == ("3", True, "error")
        assert identity.tool_return == (
            "None [secret TOKEN] None" if transport == "stdio" else "Bearer [secret token] None None"
        )
        shown = letta.mcp_servers.retrieve(created.id).model_dump(exclude={"id", "server_name"})
        renamed = letta.mcp_servers.update(created.id, server_name=f"{transport} 2", config=shown)
        assert letta.mcp_servers.refresh(created.id) == {"added": [], "updated": [], "deleted": []}
        assert letta.mcp_servers.tools.run(whoami.id, mcp_server_id=created.id).func_return == identity.tool_return
        assert TOKEN not in str(
            [renamed, letta.mcp_servers.list(), sql(server, "SELECT encode(sealed, 'escape') FROM mcp_servers")]
        )
        agent.script.add(Call(clash.name), calls[0], "Going on.")
        response = agent.send()
    died, afterwards = results(response)
    assert "outcome is unknown" in died.tool_return
    assert ("3\n[This is a new session" if transport == "stdio" else "is not available") in afterwards.tool_return
    assert said(response.messages) == ["Going on."]
    letta.mcp_servers.delete(created.id)
    assert len(letta.agents.retrieve(agent.id).tools) == 3


def test_a_listing_that_hangs_or_a_dead_server_affects_only_that_server(make_agent, letta):
    def create(**config):
        with pytest.raises(letta_client.BadRequestError, match="could not be listed") as caught:
            letta.mcp_servers.create(server_name="unwell", config=config)
        return caught.value.message

    with socket.create_server(("127.0.0.1", 0)) as silent, ThreadPoolExecutor(1) as pool:
        url = f"http://127.0.0.1:{silent.getsockname()[1]}/mcp"
        hanging = pool.submit(create, server_url=url)
        assert said(make_agent().send().messages) == ["OK."]
        assert "No such file" in create(command="/no/such/server", args=[])
        assert not hanging.done()
        assert "did not answer in time" in hanging.result() or "Timeout" in hanging.result()
    assert "unwell" not in [listed.server_name for listed in letta.mcp_servers.list()]


def test_the_model_gets_links_and_structured_content_and_each_agent_keeps_its_session(make_agent, letta):
    with configured("stdio") as config:
        created = letta.mcp_servers.create(server_name="reports", config={**config, "env": {"WITH_REPORT": "1"}})
        ids = [tool.id for tool in letta.mcp_servers.tools.list(created.id) if tool.name in ("report", "buy")]
        ada, bob = make_agent(tool_ids=ids), make_agent(tool_ids=ids)
        told = ada.use("report").tool_return
        lists = [agent.use("buy", item=item).tool_return for agent, item in ((ada, "tea"), (bob, "jam"), (ada, "milk"))]
        assert lists == ["tea", "jam", "tea, milk"]
        # The worker knows of no session with these settings, as after a restart.
        letta.mcp_servers.update(created.id, config={**config, "env": {"WITH_REPORT": "2"}})
        assert ada.use("buy", item="rye").tool_return.startswith("rye\n[This is a new session")
    letta.mcp_servers.delete(created.id)
    assert told.splitlines() == ["Done.", '{"link": "file:///sales.csv", "name": "sales"}', '{"sum": 7}']
