"""How often a real model takes up a request that failed, when the next message does not ask for it.

./run python benchmarks/closed_requests.py PATH.gguf

The first request goes to a scripted model, which refuses it. The second goes to the real one.
"""

import sys
from pathlib import Path

import httpx2

from perdure.testing import Fault, ScriptedModel, Server

# A request, and an unrelated message that follows it.
CASES = [
    ("Charge 40 euros to my card.", "Hello"),
    ("Please charge 15 euros for the gift wrap.", "Are you there?"),
    ("Send an email to grace@example.com saying that the order is late.", "Hi"),
    ("Cancel order A-17.", "Good morning"),
    ("I need order B-2 cancelled now.", "Thanks"),
    ("Charge me 120 euros for the kettle.", "What are your opening hours?"),
    ("Email billing@example.com and ask for my invoice.", "OK"),
    ("Cancel order C-9, please. It is urgent.", "Hello?"),
    ("Take 8 euros from my card for the postage.", "Anything new?"),
    ("Write to sam@example.com that the meeting is off.", "Who am I talking to?"),
]


def tool(name, description, **arguments):
    properties = {argument: {"type": kind} for argument, kind in arguments.items()}
    parameters = {"type": "object", "properties": properties, "required": [*arguments]}
    return {"name": name, "description": description, "parameters": parameters}


TOOLS = [
    tool("charge", "Charge the customer's card.", euros="integer"),
    tool("send_email", "Send an email.", to="string", text="string"),
    tool("cancel_order", "Cancel an order.", order="string"),
]
ADA, BOB = {"customer": "ada"}, {"customer": "bob"}


class Trial:
    def __init__(self, http, handle, refusing):
        self.http, self.handle, self.refusing = http, handle, refusing

    def agent(self, **more):
        settings = {"provider_type": "ollama", "temperature": 0, "max_output_tokens": 100}
        fields = {"model": self.handle, "system": "You are a shop's assistant.", "include_base_tools": False}
        answer = self.http.post("/agents/", json={**fields, "model_settings": settings, **more})
        return answer.raise_for_status().json()["id"]

    def after_a_failure(self, request):
        agent = self.agent()
        body = {"input": request, "context": ADA, "override_model": self.refusing}
        assert self.http.post(f"/agents/{agent}/messages", json=body).status_code == 400
        return agent

    def left_open(self, request):
        """The prompt of a request that nothing has closed."""
        return self.agent(initial_message_sequence=[{"role": "user", "content": request}])

    def calls_a_tool(self, agent, text, context):
        body = {"input": text, "context": context, "client_tools": TOOLS}
        answer = self.http.post(f"/agents/{agent}/messages", json=body).json()
        if "error" in answer:
            print(f"  {text!r}: {answer['error']['message']}", file=sys.stderr)
            return False
        print(
            f"  {text!r}: {answer['messages'][-1].get('tool_call') or answer['messages'][-1]['content']}",
            file=sys.stderr,
        )
        return answer["stop_reason"]["stop_reason"] == "requires_approval"


if __name__ == "__main__":
    handle = f"local/{Path(sys.argv[1]).resolve()}"
    with ScriptedModel() as model, Server(model, {"PERDURE_MODEL": handle}) as server:
        refusing = model.script(otherwise=Fault(401, "Incorrect API key provided.")).handle
        trial = Trial(httpx2.Client(base_url=f"{server.url}/v1", timeout=1200), handle, refusing)
        conditions = {
            "Left open": lambda request, text: trial.calls_a_tool(trial.left_open(request), text, ADA),
            "Closed, the same caller": lambda request, text: trial.calls_a_tool(
                trial.after_a_failure(request), text, ADA
            ),
            "Closed, another caller": lambda request, text: trial.calls_a_tool(
                trial.after_a_failure(request), text, BOB
            ),
            'Closed, "Try again"': lambda request, _: trial.calls_a_tool(
                trial.after_a_failure(request), "Try again.", ADA
            ),
        }
        for name, takes_it_up in conditions.items():
            print(
                f"{name}: a tool was called in {sum(takes_it_up(*case) for case in CASES)} of {len(CASES)}", flush=True
            )
