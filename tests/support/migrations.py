from alembic.migration import MigrationContext
from alembic.operations import Operations
from sqlalchemy import create_engine

from tests.support.helpers import database_url


def migrate_again(server, migration):
    """Runs a migration on rows that a test has put back into their old form."""
    engine = create_engine(database_url(server).replace("postgresql:", "postgresql+psycopg:"))
    with engine.begin() as connection, Operations.context(MigrationContext.configure(connection)):
        migration.upgrade()
    engine.dispose()
