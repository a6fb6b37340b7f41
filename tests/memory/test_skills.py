"""Skills: adding, opening, running, writing, sharing and moving them."""

import json
import zipfile
from io import BytesIO
from uuid import uuid4

import pytest

from perdure.domain.errors import Invalid
from perdure.domain.memory.skills import Skill, SkillFiles
from perdure.llm import tokens
from perdure.memory.context import skill_list
from perdure.memory.skills import checks
from perdure.testing import Call
from tests.support.helpers import eventually, run_cli, tables_with


def skill_md(name="refunds", description="How to refund an order.", body="First check the receipt."):
    return f"---\nname: {name}\ndescription: {description}\n---\n{body}"


def put(http, agent, name="refunds", **fields):
    files = {"SKILL.md": skill_md(name, **fields)}
    return http.put(f"/agents/{agent.id}/skills/{name}", json={"files": files}).raise_for_status().json()


def zipped(files):
    with zipfile.ZipFile(packed := BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        for path, content in files.items():
            archive.writestr(path, content)
    return packed


def test_a_folder_is_added_opened_on_demand_and_its_script_runs(make_agent, server, tmp_path):
    (scripts := tmp_path / "refunds/scripts").mkdir(parents=True)
    (scripts.parent / "SKILL.md").write_text(skill_md())
    (scripts.parent / ".DS_Store").write_bytes(b"\0")
    (scripts.parent / "logo.png").write_bytes(b"\x89PNG\0")
    (scripts / "fee.py").write_text("print(len(open(__file__[:-14] + 'logo.png', 'rb').read()))")
    agent = make_agent(tools=["run_code"])
    agent.send()
    assert "refunds is at version 1" in run_cli(server, "skills", "add", agent.id, str(scripts.parent)).stdout
    opened = agent.use("skill_open", name="refunds").tool_return
    system = agent.requests[-1].system
    assert ("refunds: How to refund an order." in system, "receipt" in system) == (True, False)
    assert "First check the receipt.\n[Its other files: logo.png, scripts/fee.py." in opened
    assert agent.use("skill_open", name="refunds", file="scripts/fee.py").tool_return.startswith("print(")
    code = "import subprocess, sys; subprocess.run([sys.executable, 'skills/refunds/scripts/fee.py']).returncode"
    assert agent.use("run_code", code=code).tool_return == "5\n0"
    assert run_cli(server, "skills", "remove", agent.id, "refunds").returncode == 0
    agent.send()
    assert ("skill_open" in agent.requests[-1].tools, "refunds" in agent.requests[-1].system) == (False, False)


def test_an_agent_writes_its_own_with_history_but_not_a_shared_one(make_agent, http):
    agent, other = make_agent(tools=["skill_write"]), make_agent()
    for steps in ("Step one.", "Step two."):
        told = agent.use("skill_write", name="tea", description="Brewing: hot", instructions=steps)
    assert told.tool_return == "The skill tea is kept, as version 2."
    (skill,) = http.get(f"/agents/{agent.id}/skills").json()
    assert [each["author"] for each in http.get(f"/skills/{skill['id']}/revisions").json()] == [agent.id] * 2
    http.patch(f"/agents/{other.id}/skills/attach/{skill['id']}").raise_for_status()
    assert http.post(f"/skills/{skill['id']}/restore", json={"version": 1}).json()["version"] == 3
    assert other.use("skill_open", name="tea").tool_return.endswith("Step one.")
    assert "is shared" in agent.use("skill_write", name="tea", description="x", instructions="y").tool_return
    assert "`name` must be" in agent.use("skill_write", name="green/tea", description="x", instructions="y").tool_return


def test_an_erasure_lists_the_skill_that_was_written_in_the_message_s_run(make_agent, http):
    (agent := make_agent(tools=["skill_write"])).use("skill_write", name="tea", description="x", instructions="y")
    (skill,) = http.get(f"/agents/{agent.id}/skills").json()
    asked = next(message for message in agent.history() if message.message_type == "user_message")
    assert agent.erase("messages", asked.id)["skills_written_in_its_run"] == [skill["id"]]


def test_a_sleep_time_agent_keeps_a_skill_for_its_agent(make_agent, model, letta, http):
    helper = model.script(Call("skill_write", {"name": "tea", "description": "Brewing.", "instructions": "Boil."}))
    agent = make_agent(enable_sleeptime=True, extra_body={"sleeptime": {"model": helper.handle, "frequency": 1}})
    http.patch(f"/agents/{agent.state.managed_group.agent_ids[0]}", json={"add_tools": ["skill_write"]})
    agent.send()
    eventually(lambda: http.get(f"/agents/{agent.id}/skills").json())
    assert agent.use("skill_open", name="tea").tool_return.endswith("Boil.")


def test_skills_travel_in_agent_files_and_templates_and_go_with_their_agent(make_agent, http, letta, server):
    put(http, agent := make_agent(), body=(mark := f"zq{uuid4().int}"))
    file = http.get(f"/agents/{agent.id}/export").json()
    file["skills"] += [{"name": "far", "source_url": "a/b/c", "files": None}, {"name": "bad", "files": {"../x": ""}}]
    imported = http.post("/agents/import", files={"file": json.dumps(file)}).json()
    assert [note[:27] for note in imported["notes"]] == ["The skill far was left out.", "The skill bad was left out."]
    assert http.get(f"/agents/{imported['agent_ids'][0]}/skills/refunds").json()["files"]["SKILL.md"].endswith(mark)
    for agent_id in (agent.id, *imported["agent_ids"]):
        letta.agents.delete(agent_id)
    assert tables_with(server, mark) == []
    shared, follower, name = (
        http.post("/skills/", json={"files": {"SKILL.md": skill_md()}}).json(),
        make_agent(),
        uuid4().hex,
    )
    for ids in ([shared["id"]], []):
        http.put(
            f"/templates/{name}", json={"agent": {"model": follower.script.handle, "skill_ids": ids}}
        ).raise_for_status()
        follower.update(extra_body={"template": name})
        follower.send()
        assert ("skill_open" in follower.requests[-1].tools, "refunds" in follower.requests[-1].system) == (
            bool(ids),
        ) * 2


def test_a_fork_at_a_step_has_the_skill_as_it_was(make_agent, http):
    put(http, agent := make_agent(), body="The old way.")
    step_id = agent.send().messages[-1].step_id
    put(http, agent, body="The new way.")
    http.post(f"/steps/{step_id}/fork", json={"name": f"{agent.id}-fork"}).raise_for_status()
    (fork,) = http.get("/agents/", params={"name": f"{agent.id}-fork"}).json()
    assert http.get(f"/agents/{fork['id']}/skills/refunds").json()["files"]["SKILL.md"].endswith("The old way.")


def test_words_find_a_skill_that_is_not_listed(make_agent, http):
    agent = make_agent()
    for number in range(10):
        put(http, agent, f"skill-{number}", description="Mending bicycles." if number == 9 else "Other things.")
    assert agent.use("skill_open", name="bicycle").tool_return.splitlines()[1] == "skill-9: Mending bicycles."


@pytest.mark.parametrize(("count", "budget"), [(3, 1500), (100, 1500), (100, 15_000), (1000, 1500), (100, 300)])
def test_many_skills_keep_to_their_share_of_the_window(count, budget):
    held = [Skill(name=f"skill-{number}", description="Some words here. " * 50) for number in range(count)]
    listed = skill_list.section(held, budget)
    assert tokens.count(listed) <= min(budget, skill_list.MOST_TOKENS)
    assert f"skill-{count - 1}" in listed or "more. Give skill_open" in listed


@pytest.mark.parametrize(
    ("files", "cause"),
    [
        ({"README.md": "x"}, "needs a SKILL.md"),
        ({"skill.md": skill_md()}, "It has skill.md"),
        ({"SKILL.md": skill_md(description="Refund order #12")}, "end the `description` at its #"),
        ({"SKILL.md": "# Refunds"}, "SKILL.md must start"),
        ({"SKILL.md": skill_md(description="@home")}, "(?s)SKILL.md .* needs quotes.* line 3"),
        ({"SKILL.md": skill_md(description="")}, "SKILL.md: `description`"),
        ({"SKILL.md": skill_md("Refunds!")}, "SKILL.md: `name` must"),
        ({"SKILL.md": skill_md("other")}, "SKILL.md: `name` is other"),
        *(
            ({"SKILL.md": skill_md(), path: ""}, "leaves the skill's folder")
            for path in ("../x", "/x", "a/../../x", "C:x", "a\\b")
        ),
        ({"SKILL.md": skill_md(), "a": "", "a/b": ""}, "'a' names two things"),
    ],
)
def test_a_malformed_skill_is_refused_by_name(files, cause):
    with pytest.raises(Invalid, match=cause):
        checks.described(SkillFiles(files=files), "refunds")


def test_a_zip_is_read_as_people_make_it_and_refused_if_it_is_unsafe():
    saved = skill_md().replace("\n", "\r\n").encode("utf-8-sig")
    for files in (
        {"SKILL.md": saved},
        {"refunds/SKILL.md": saved, "__MACOSX/refunds/._SKILL.md": "x"},
        {"a\\SKILL.md": saved},
    ):
        assert checks.described(checks.from_zip(zipped(files))) == ("refunds", "How to refund an order.")
    for packed, cause in [
        (zipped({"SKILL.md": saved, "../x": ""}), "'../x' leaves"),
        (zipped({"SKILL.md": saved, "big": "0" * 11 * 2**20}), "unpacks to"),
        (BytesIO(b"no zip"), "not a zip"),
    ]:
        with pytest.raises(Invalid, match=cause):
            checks.from_zip(packed)


def test_skill_md_is_the_same_however_it_was_saved():
    text = skill_md(description="Rembourser une commande déjà payée à la livraison.")
    saved = [text.encode("utf-16"), text.encode("cp1252"), text.replace("\n", "\r"), text.replace(" ", "\xa0")]
    read = {checks.described(checks.from_zip(zipped({"SKILL.md": each}))) for each in [text, *saved]}
    assert read == {("refunds", "Rembourser une commande déjà payée à la livraison.")}


@pytest.mark.parametrize(
    ("name", "description"),
    [
        ("refunds", "Use when: it's asked for,\n  as in: now"),
        ("refunds # note: x", "\n  Use when: asked\n\n  or later"),
        ("refunds", "x" * 1068),
        ("Refunds", "Pays back."),
    ],
    ids=["colon", "paragraphs", "long", "capitals"],
)
def test_a_skill_that_other_agents_load_is_taken(make_agent, http, name, description):
    files = {"SKILL.md": skill_md(name, description)}
    skill = http.put(f"/agents/{make_agent().id}/skills/refunds", json={"files": files}).raise_for_status().json()
    assert (skill["name"], skill["description"]) == ("refunds", " ".join(description.split()))
