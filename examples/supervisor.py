"""A supervisor asks every worker with a tag at once. They share one block, in which each notes what it finds.

python examples/supervisor.py MODEL [PERDURE_URL]
"""

import sys

from perdure.starter import Perdure


def main(model: str, perdure_url: str = "http://127.0.0.1:8283") -> None:
    with Perdure(perdure_url) as perdure:
        supervisor = perdure.create_agent(
            key="review-supervisor",
            name="supervisor",
            model=model,
            blocks={"persona": "You lead the agents tagged `reviewer`. Ask them all, then decide.", "findings": ""},
            tools=["send_message_to_agents_matching_tags"],
        )
        findings = perdure.blocks(supervisor.id)["findings"]
        for field in ("security", "cost", "usability"):
            perdure.create_agent(
                key=f"review-{field}",
                name=field,
                model=model,
                tags=["reviewer"],
                blocks={"persona": f"You review plans for {field}. Add your main concern to `findings`, then reply."},
                block_ids=[findings.id],
            )
        reply = perdure.ask(supervisor.id, "Should we let customers log in with a link sent by e-mail?")
        print(reply.error or reply.text)
        print("Findings:", perdure.blocks(supervisor.id)["findings"].value, sep="\n")


if __name__ == "__main__":
    main(*sys.argv[1:])
