"""Runs `perdure` with one safeguard taken out, to show that the checker notices."""

import sys
from dataclasses import replace

from perdure.activities.open_call import OpenCall
from perdure.cli.main import main
from perdure.domain.ids import new_id
from perdure.store.runs import run_lifecycle, steps


def without_the_fence():
    async def always(*_):
        return True

    OpenCall.pass_fence = always


def without_receipts():
    """A repeated call finds neither its outcome nor its result's id taken."""
    find_call = steps.find_call

    async def as_new(*arguments):
        stored, *rest = await find_call(*arguments)
        return replace(stored, call=stored.call.but(outcome=None)), *rest

    steps.find_call = as_new
    run_lifecycle.derived_id = lambda kind, *_: new_id(kind)


if __name__ == "__main__":
    {"fence": without_the_fence, "receipt": without_receipts}[sys.argv.pop(1)]()
    main()
