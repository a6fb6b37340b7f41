"""Other people's services: a workflow that takes replies, and a receiver of webhooks."""

import json
import subprocess
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from uuid import uuid4

from perdure.settings import load_settings
from tests.support.helpers import eventually, with_temporal


def temporal_cli(server, *arguments):
    program = next(load_settings().cache_dir.glob("programs/temporal-*/bin/temporal"))
    command = [program, *arguments, "--address", server.temporal_address]
    subprocess.run(
        command, check=True, capture_output=True, env={"TEMPORAL_VERSION_CHECK_DISABLED": "1", "HOME": server.data_dir}
    )


def signal(server, agent, name, *bodies):
    async def send(client):
        for body in bodies:
            await client.get_workflow_handle(agent.id).signal(name, body)

    with_temporal(server, send)


class Caller:
    """A workflow with no worker. Its history shows the signals that it is sent, exactly as they came."""

    def __init__(self, server):
        self._server, self.id = server, f"caller-{uuid4()}"
        self.address = {"workflow_id": self.id, "signal": "answer"}
        with_temporal(server, lambda client: client.start_workflow("Caller", id=self.id, task_queue="nobody"))

    def replies(self):
        history = with_temporal(self._server, lambda client: client.get_workflow_handle(self.id).fetch_history())
        signals = [event.workflow_execution_signaled_event_attributes for event in history.events]
        return [json.loads(each.input.payloads[0].data) for each in signals if each.signal_name == "answer"]

    def await_replies(self, count, seconds=60):
        return eventually(lambda: len(replies := self.replies()) >= count and replies, seconds)


class Receiver(ThreadingHTTPServer):
    """Answers with the given statuses, and then with 200."""

    def __init__(self, *statuses):
        self.statuses, self.requests = list(statuses), []
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}/hook"
        threading.Thread(target=self.serve_forever, args=[0.05], daemon=True).start()

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()

    def await_bodies(self, count):
        eventually(lambda: len(self.requests) >= count)
        return [json.loads(body) for body, _ in self.requests]


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = self.rfile.read(int(self.headers["content-length"]))
        self.send_response(self.server.statuses.pop(0) if self.server.statuses else 200)
        self.end_headers()
        self.server.requests.append((body, dict(self.headers)))

    def log_message(self, *_):
        pass
