"""An agent that works on a schedule, with nobody connected. This sets it up, shows its first round, and exits.

python examples/background_agent.py MODEL [PERDURE_URL] [CRON]
"""

import sys
import time

from perdure.starter import Perdure


def main(model: str, perdure_url: str = "http://127.0.0.1:8283", cron: str = "* * * * *") -> None:
    with Perdure(perdure_url) as perdure:
        agent = perdure.create_agent(
            key="journal-keeper",
            model=model,
            timezone="Europe/Lisbon",
            blocks={"persona": "You keep a journal, and add one short line to it on each round.", "journal": ""},
            tools=["schedule_wakeup"],
        )
        schedule_id = perdure.schedule(agent.id, "Time for your round.", cron=cron)
        try:
            print("Waiting for the first round ...", flush=True)
            while not (run_id := perdure.request("GET", f"/agents/{agent.id}/schedule/{schedule_id}")["last_run_id"]):
                time.sleep(0.5)
            reply = perdure.wait(run_id)
            print(reply.error or reply.text)
            print("Journal:", perdure.blocks(agent.id)["journal"].value, sep="\n")
        finally:
            perdure.unschedule(agent.id, schedule_id)  # Leave this out, and it goes on for years.


if __name__ == "__main__":
    main(*sys.argv[1:])
