import asyncio
import json

import psutil

from perdure import schema_checks
from tests.support.costly import COSTLY_FORMATS


def test_a_check_outlasts_its_helper():
    schema, reply = COSTLY_FORMATS["unique"]

    async def check_and_kill():
        before = set(psutil.Process().children())
        assert await schema_checks.violation({}, schema) is None
        (helper,) = set(psutil.Process().children()) - before
        checking = asyncio.create_task(schema_checks.violation(json.loads(reply), schema))
        await asyncio.sleep(0.2)
        helper.kill()
        return await checking

    assert "took over 2 seconds" in asyncio.run(check_and_kill())
