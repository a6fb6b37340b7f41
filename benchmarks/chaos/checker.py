"""Reads what was stored, with SQL and none of Perdure's code, and lists each broken promise."""

import json
import re
from collections import Counter, defaultdict
from itertools import groupby
from typing import NamedTuple

LONGEST_LAG_SECONDS = 3
_IS_RECEIPT = "kind = 'approval' OR kind IN ('callback', 'workflow') AND result IS NULL"
_EDITIONS = """
SELECT r.id, v.source ->> 'system', left(n.content -> 'instructions' ->> 'text', 20)
FROM runs r JOIN template_versions v ON (v.name, v.number) = (r.template, r.template_version)
    JOIN steps s ON s.run_id = r.id AND s.kind = 'reply' JOIN snapshots n ON n.id = s.snapshot_id
WHERE r.template = 'crew'
"""


class Message(NamedTuple):
    agent: str
    conversation: str
    run: str | None
    role: str
    otid: str | None
    parts: list


class Called(NamedTuple):
    tool: str
    arguments: dict
    run: str
    results: list
    verdict: str | None  # The outcome of a deferred call.

    @property
    def succeeded(self):
        return self.verdict == "success" if self.verdict else any(result["ok"] for result in self.results)

    @property
    def was_sent(self):
        return self.succeeded or any(result["text"].startswith("Timed out") for result in self.results)


class Stored:
    def __init__(self, cluster, agents):
        theirs = "WHERE agent_id = ANY(%s)"
        rows = cluster.sql(
            f"SELECT agent_id, conversation_id, run_id, role, otid, parts FROM messages {theirs} ORDER BY 2, position",
            agents,
        )
        self.messages = [Message(*row) for row in rows]
        self.runs = {
            run: outcome
            for run, *outcome in cluster.sql(f"SELECT id, status, stop_reason, failure FROM runs {theirs}", agents)
        }
        self.approvals = cluster.sql(
            "SELECT run_id, coalesce(result ->> 'consent', 'pending') FROM waits WHERE blocks = 'conversation'"
        )
        outcome = "coalesce(payload #>> '{deferral,call,outcome}', 'open')"
        self.verdicts = dict(
            cluster.sql(f"SELECT key, {outcome} FROM waits WHERE kind = 'approval' AND blocks = 'nothing'")
        )
        self.editions = cluster.sql(_EDITIONS)
        self.left_waiting = cluster.sql(f"SELECT kind, id FROM waits WHERE resolved_at IS NULL OR NOT ({_IS_RECEIPT})")
        self.lines = Counter(
            line
            for (value,) in cluster.sql("SELECT value FROM blocks WHERE label IN ('own', 'team')")
            for line in value.split()
        )
        self.effects = Counter(mark for mark in cluster.effects() if mark.startswith("x"))
        self.defects = [line for line in cluster.log_lines() if '"level": "error"' in line and '"logger"' not in line]
        self.lags = [json.loads(line) for line in cluster.log_lines() if "the event loop was held up" in line]
        results, written = defaultdict(list), []
        for message in self.messages:
            for part in message.parts:
                if part["kind"] == "result":
                    results[part["call_id"]].append(part)
                if part["kind"] == "call":
                    written.append((part, message.run))
        self.calls = [
            Called(part["name"], json.loads(part["arguments"]), run, results[part["id"]], self.verdicts.get(part["id"]))
            for part, run in written
        ]

    def counts(self):
        return {
            "runs": len(self.runs),
            "edits": self.lines.total(),
            "effects": self.effects.total(),
            "effects of unknown outcome": sum(call.tool == "effect" and not call.succeeded for call in self.calls),
            "messages between agents": sum(message.role == "agent" for message in self.messages),
            "approvals": len(self.approvals),
            "deferred approvals": len(self.verdicts),
            "tasks": sum(call.tool == "delegate" for call in self.calls),
            "steps on a template": len(self.editions),
            "summaries": sum(message.role == "summary" for message in self.messages),
        }


def violations(stored, acknowledged):
    checks = (
        _outcomes(stored),
        _order(stored, acknowledged),
        _edits(stored),
        _effects(stored),
        _mail(stored),
        _tasks(stored),
        _waits(stored),
        _editions(stored),
        _lags(stored),
    )
    return [*(each for check in checks for each in check), *(f"defect: {line}" for line in stored.defects)]


def _outcomes(stored):
    """No fault here is permanent, so every run must end well, with one reply."""
    replies = Counter(m.run for m in stored.messages if m.role == "assistant" and m.parts[0]["kind"] == "text")
    paused = dict(stored.approvals)
    for run, (status, reason, failure) in stored.runs.items():
        if reason is None:
            yield f"stuck: {run} is {status}"
        elif paused.get(run, "approved") != "approved":
            yield f"approval: that of {run} is {paused[run]}"
        elif (reason, replies[run]) != (("requires_approval", 0) if run in paused else ("end_turn", 1)):
            yield f"outcome: {run} ended with {reason} and {replies[run]} replies: {failure}"
    yield from (f"result: {call}" for call in stored.calls if len(call.results) != 1)


def _order(stored, acknowledged):
    for agent, keys in acknowledged.items():
        own = [message for message in stored.messages if message.conversation == agent and message.run]
        if (taken := [message.otid for message in own if message.otid]) != keys:
            yield f"order: {agent} acknowledged {keys}, and took {taken}"
        if len(stretches := [run for run, _ in groupby(message.run for message in own)]) != len(set(stretches)):
            yield f"order: runs of {agent} overlap"


def _edits(stored):
    wanted = Counter(call.arguments["new_string"] for call in stored.calls if call.tool == "memory_insert")
    for mark in wanted.keys() | stored.lines.keys():
        if (wanted[mark], stored.lines[mark]) != (1, 1):
            yield f"edit: {mark} was asked for {wanted[mark]} times, and is there {stored.lines[mark]} times"


def _effects(stored):
    calls = {call.arguments["mark"]: call for call in stored.calls if call.tool == "effect"}
    for mark in calls.keys() | stored.effects.keys():
        allowed = {0} if mark not in calls else {1} if calls[mark].succeeded else {0, 1}
        if stored.effects[mark] not in allowed:
            yield f"effect: {mark} happened {stored.effects[mark]} times"


def _mail(stored):
    letters = [call for call in stored.calls if "other_agent_id" in call.arguments]
    sent = Counter((call.arguments["other_agent_id"], call.arguments["message"]) for call in letters if call.was_sent)
    received = Counter((m.agent, m.parts[0]["text"]) for m in stored.messages if m.role == "agent")
    for letter in (sent - received) + (received - sent):
        yield f"mail: {letter} was sent {sent[letter]} times, and received {received[letter]} times"
    for call in letters:
        answer = f"Done {call.arguments['message'].split()[2]}" if call.tool.endswith("reply") else "Sent."
        if call.succeeded and call.results[0]["text"] != answer:
            yield f"mail: the wrong answer in {call}"


def _tasks(stored):
    given = Counter(m.parts[0]["text"] for m in stored.messages if m.role == "user" and m.conversation != m.agent)
    for call in (call for call in stored.calls if call.tool == "delegate"):
        task = call.arguments["task"]
        if given.pop(task, 0) != 1 or [result["text"] for result in call.results] != [f"Done {task.split()[2]}"]:
            yield f"task: not done once, or the wrong answer, in {call}"
    yield from (f"task: nobody gave {task}" for task in given)


def _waits(stored):
    yield from (f"wait: {wait} is left" for wait in stored.left_waiting)
    yield from (f"verdict: {call} is {how}" for call, how in stored.verdicts.items() if how not in ("success", "error"))


def _editions(stored):
    """Each step is prompted as the version of the template that its run began with."""
    for run, system, sent in stored.editions:
        if not sent.startswith(system):
            yield f"template: {run} began as {system!r}, and was prompted as {sent!r}"


def _lags(stored):
    """A process that is frozen, or starved by the others, is late too, but uses no processor time meanwhile."""
    yield from (
        f"lag: {lag}" for lag in stored.lags if min(lag["seconds"], lag["processor_seconds"]) > LONGEST_LAG_SECONDS
    )


def chore_violations(cluster, chores, agents):
    def words(query, *parameters):
        return Counter(word for (text,) in cluster.sql(query, *parameters) for word in re.findall(r"[a-z]+\d+\.", text))

    failed = "SELECT id, stop_reason, failure FROM runs WHERE agent_id <> ALL(%s) AND status <> 'completed'"
    failed += " AND template IS DISTINCT FROM 'on-call'"
    yield from (f"outcome: {run}" for run in cluster.sql(failed, [*agents, *chores.deleted]))
    yield from chores.on_call.violations(cluster)
    yield from chores.jobs.violations(cluster)
    unfinished = cluster.sql("SELECT id FROM erasure_jobs WHERE completed_at IS NULL")
    yield from (f"erasure: {job} has not ended" for (job,) in unfinished)
    fired = words("SELECT parts::text FROM messages WHERE agent_id = %s AND role = 'user'", chores.scheduler)
    for mark, is_promised in chores.scheduled.items():
        if not is_promised <= fired[mark] <= 1:
            yield f"schedule: {mark} fired {fired[mark]} times"
    of_helper = "FROM messages m JOIN agents a ON a.id = m.agent_id WHERE a.serves_id = %s AND m.role <> 'summary'"
    read = words(f"SELECT m.parts::text {of_helper}", chores.sleeper)
    yield from (f"sleep-time: {mark} was read {read[mark]} times" for mark in chores.noted if read[mark] != 1)
    gone = "|".join([*chores.erased, *chores.deleted])  # What a deleted agent cost stays in `usage`.
    only_ids = "('tombstones', 'usage', 'leftovers', 'erasure_jobs', 'erasure_log', 'daily_costs', 'audit')"
    tables = f"SELECT tablename FROM pg_tables WHERE schemaname = 'public' AND tablename NOT IN {only_ids}"
    for (table,) in cluster.sql(tables):
        for (mark,) in cluster.sql(
            f"SELECT DISTINCT substring(t::text, %s) FROM {table} t WHERE t::text ~ %s", gone, gone
        ):
            yield f"remains: {mark} is still in {table}"
