"""Replays a workflow's history inside Temporal's sandbox."""

import asyncio
import json
import re

from temporalio.contrib.pydantic import pydantic_data_converter
from temporalio.worker import Replayer
from temporalio.worker.workflow_sandbox import SandboxedWorkflowRunner, SandboxRestrictions

from perdure.domain.ids import digest
from perdure.worker import WORKFLOWS
from tests.support.helpers import ROOT

RECORDED = ROOT / "tests/histories"
STRICT = SandboxedWorkflowRunner(SandboxRestrictions.default.with_passthrough_modules("perdure.domain"))


def replay(history):
    replayer = Replayer(workflows=WORKFLOWS, workflow_runner=STRICT, data_converter=pydantic_data_converter)
    return asyncio.run(replayer.replay_workflow(history))


def record(history):
    text = re.sub(r'"(\d+)@[^"]*"', r'"\1@worker"', history.to_json())
    (RECORDED / f"{digest(text)[:8]}.json").write_text(json.dumps(json.loads(text), separators=(",", ":")) + "\n")
