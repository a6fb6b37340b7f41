from perdure.memory.owned.registry import OWNED
from perdure.store.db.schema import metadata


def test_each_table_with_an_agent_s_id_belongs_to_one_owned_kind():
    listed = [table.name for owned in OWNED for table in (*owned.tables, *owned.large_tables, *owned.outliving_tables)]
    with_id = {table.name for table in metadata.tables.values() if "agent_id" in table.c}
    assert with_id - set(listed) == set()
    assert len(listed) == len(set(listed))


def test_what_does_not_outlive_its_agent_goes_with_the_agent_s_row():
    def cascades(table):
        parents = [key.column.table for key in table.foreign_keys if key.ondelete == "CASCADE"]
        return table.name == "agents" or any(cascades(parent) for parent in parents if parent is not table)

    for owned in OWNED:
        assert [table.name for table in (*owned.tables, *owned.large_tables) if not cascades(table)] == []
        assert [table.name for table in owned.outliving_tables if cascades(table)] == []
