"""What a Python tool's `client` may reach when it is limited to its own agent."""

import re

from fastapi import Request

from perdure.domain.errors import Forbidden
from perdure.domain.tools.tools import ClientReach, ToolCaller

# Its memory and its past. Not what would attach another's memory, change its tools or answer its approvals.
_OWN_AGENT = re.compile(
    r"GET /v1/agents/\{agent_id\}(/(messages|context|files|core-memory/.*))?"
    r"|PATCH /v1/agents/\{agent_id\}/core-memory/blocks/\{label.*"
    r"|\w+ /v1/agents/\{agent_id\}/(archival-memory|facts).*"
)
_NOT_ITS_OWN = (
    "This tool's `client` reaches only its own agent's memory and messages. "
    'To let it reach the whole tenant, save the tool with `client: "tenant"`.'
)


def check(tool: ToolCaller, route: str, request: Request) -> None:
    if tool.reach is ClientReach.NONE:
        raise Forbidden("This tool has no `client`.")
    is_own = _OWN_AGENT.fullmatch(route) and request.path_params["agent_id"] == tool.agent_id
    if tool.reach is ClientReach.AGENT and not is_own:
        raise Forbidden(_NOT_ITS_OWN)
