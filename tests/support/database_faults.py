"""Ways in which a running Postgres fails without dying. Each takes a function that runs a statement."""

from contextlib import contextmanager, suppress

import psutil


@contextmanager
def failing_writes(sql, table, action):
    """Runs a statement of PL/pgSQL before each insert into a table."""
    sql(
        f"CREATE OR REPLACE FUNCTION fail() RETURNS trigger AS $$ BEGIN {action}; RETURN NEW; END $$ LANGUAGE plpgsql",
    )
    sql(f"CREATE TRIGGER failing BEFORE INSERT ON {table} FOR EACH ROW EXECUTE FUNCTION fail()")
    try:
        yield
    finally:
        sql(f"DROP TRIGGER failing ON {table}")


def full_disk(sql):
    """Postgres's own error, for the table that grows most. As on a real disk, rows that fit in a page still go in."""
    return failing_writes(sql, "messages", "RAISE disk_full USING MESSAGE = 'No space left on device'")


@contextmanager
def silent_connections(sql):
    """The open connections stay open and never answer, as when a pooler dies. New ones work."""
    idle = "SELECT pid FROM pg_stat_activity WHERE backend_type = 'client backend' AND state = 'idle'"
    frozen = []
    for (pid,) in sql(idle):
        with suppress(psutil.NoSuchProcess):
            (backend := psutil.Process(pid)).suspend()
            frozen.append(backend)
            # One that has just begun a statement may hold locks, which a dead pooler's backend would give up.
            if not sql(f"{idle} AND pid = %s", pid):
                frozen.pop().resume()
    try:
        yield
    finally:
        for backend in frozen:
            with suppress(psutil.NoSuchProcess):
                backend.resume()
