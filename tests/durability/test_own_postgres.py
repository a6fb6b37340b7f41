"""A Postgres that someone else runs: one that fails over, stands behind PgBouncer, or lacks something."""

import os
import shutil
import subprocess
import tempfile
from contextlib import contextmanager
from pathlib import Path
from urllib.parse import urlsplit

import psycopg
import pytest
from letta_client import Letta

from perdure.embedded import programs
from perdure.embedded.postgres import Postgres
from perdure.embedded.server import ServerProcess
from perdure.embedded.service import free_port
from perdure.settings import load_settings, running_as_root
from perdure.testing.server import isolated_environment
from tests.support.helpers import NO_ANTHROPIC, QUICK, eventually, perdure, said


def execute(url, *statements):
    with psycopg.connect(url.replace("+psycopg", ""), autocommit=True) as connection:
        for statement in statements:
            cursor = connection.execute(statement)
        return cursor.fetchone()[0] if cursor.description else None


@contextmanager
def postgres(standby_of=None):
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "logs").mkdir()
        service = Postgres(Path(folder), programs.install(programs.POSTGRES, load_settings().cache_dir))
        if standby_of:
            copy = ["-d", standby_of.url, "-D", service.folder, "--write-recovery-conf", "--checkpoint=fast"]
            subprocess.run([service.programs / "pg_basebackup", *copy, "--no-sync"], check=True)
        service.start()
        try:
            service.wait_until_ready()
            yield service
        finally:
            service.stop()


@contextmanager
def serving(own_services, model, tmp_path, url):
    environment = {**isolated_environment(), **own_services, **model.environment, **NO_ANTHROPIC, **QUICK}
    with ServerProcess(tmp_path, free_port(), environment | {"PERDURE_DATABASE_URL": url}) as own:
        yield Letta(base_url=own.url, api_key="x", max_retries=8)


def test_after_a_failover_the_pool_leaves_the_old_primary_that_is_still_up(own_services, model, tmp_path):
    with postgres() as old, postgres(standby_of=old) as new:
        both = old.url.replace(f":{old.port}/", f":{old.port},127.0.0.1:{new.port}/")
        with serving(own_services, model, tmp_path, both) as letta:
            agent = letta.agents.create(model=model.script("Before.", "After.").handle, embedding="openai/e")
            letta.agents.messages.create(agent.id, input="Hi")
            execute(old.url, "ALTER SYSTEM SET default_transaction_read_only = on", "SELECT pg_reload_conf()")
            written = execute(old.url, "SELECT pg_sleep(0.2)", "SELECT pg_current_wal_lsn()")
            eventually(lambda: execute(new.url, f"SELECT pg_last_wal_replay_lsn() >= '{written}'"))
            assert execute(new.url, "SELECT pg_promote()")
            letta.agents.messages.create(agent.id, input="Again")
            assert said(letta.agents.messages.list(agent.id, order="asc")) == ["Before.", "After."]
        assert [execute(each.url, "SELECT count(*) FROM runs") for each in (old, new)] == [1, 2]


@contextmanager
def pgbouncer(url):
    """Yields a URL to which the name of a pool's mode can be added."""
    if not (program := shutil.which("pgbouncer", path=f"{os.defpath}:/usr/sbin")):
        pytest.skip("run .ci/prepare to install PgBouncer")
    to, port = urlsplit(url), free_port()
    target = f"host=127.0.0.1 port={to.port} dbname={to.path[1:]} user={to.username} password={to.password}"
    pools = "\n".join(f"{mode} = {target} pool_mode={mode} pool_size=40" for mode in ("session", "transaction"))
    own = f"listen_addr = 127.0.0.1\nlisten_port = {port}\nunix_socket_dir =\nauth_type = any"
    with tempfile.NamedTemporaryFile("w") as configuration:
        configuration.write(f"[databases]\n{pools}\n[pgbouncer]\n{own}\n")
        configuration.flush()
        Path(configuration.name).chmod(0o644)
        command = [program, *(["--user", "nobody"] if running_as_root() else []), configuration.name]
        with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
            try:
                assert any("process up" in line for line in process.stderr)
                yield f"postgresql://perdure@127.0.0.1:{port}/"
            finally:
                process.kill()


def test_pgbouncer_works_in_session_mode_and_its_transaction_mode_is_named(own_services, model, tmp_path):
    with pgbouncer(own_services["PERDURE_DATABASE_URL"]) as pooler:
        refused = perdure("migrate", **own_services | {"PERDURE_DATABASE_URL": f"{pooler}transaction"})
        assert "a pooler in transaction mode" in refused.stderr
        with serving(own_services, model, tmp_path, f"{pooler}session") as letta:
            agent = letta.agents.create(model=model.script("Pooled.").handle, embedding="openai/e")
            assert said(letta.agents.messages.create(agent.id, input="Hi").messages) == ["Pooled."]


def test_a_missing_right_and_an_old_pgvector_are_named(own_services):
    admin, name = own_services["PERDURE_DATABASE_URL"], own_services["PERDURE_TASK_QUEUE"]
    execute(admin, f"CREATE ROLE {name} LOGIN PASSWORD 'x'", f"ALTER DATABASE {name} OWNER TO {name}")
    own = own_services | {"PERDURE_DATABASE_URL": f"postgresql://{name}:x@127.0.0.1:{urlsplit(admin).port}/{name}"}
    assert "Have an administrator run `CREATE EXTENSION vector`" in perdure("migrate", **own).stderr
    execute(admin, "CREATE EXTENSION vector")
    assert perdure("migrate", **own).returncode == 0
    execute(admin, "UPDATE pg_extension SET extversion = '0.6.2' WHERE extname = 'vector'")
    assert "has pgvector 0.6.2, and Perdure needs 0.8" in perdure("worker", **own).stderr
