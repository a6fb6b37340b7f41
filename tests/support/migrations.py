from alembic.migration import MigrationContext
from alembic.operations import Operations
from sqlalchemy import create_engine

from tests.support.helpers import database_url


def migrate_again(server, migration, *dropped_columns):
    """Runs a migration's function on rows that a test has put back into their old form.

    `dropped_columns` are `(table, column, SQL for its type and value)`, and exist while it runs.
    """
    engine = create_engine(database_url(server).replace("postgresql:", "postgresql+psycopg:"))
    with engine.begin() as connection, Operations.context(MigrationContext.configure(connection)):
        for table, column, definition in dropped_columns:
            connection.exec_driver_sql(f"ALTER TABLE {table} ADD {column} {definition}")
        migration()
        for table, column, _ in dropped_columns:
            connection.exec_driver_sql(f"ALTER TABLE {table} DROP {column}")
    engine.dispose()
