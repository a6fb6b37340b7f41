"""A request for one page of a list."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Page:
    """`after` and `before` are ids, and mean later and earlier in the requested order."""

    limit: int
    ascending: bool
    after: str | None = None
    before: str | None = None
    tenant_id: str | None = None  # Whose those ids must be.


EVERYTHING = Page(2**31 - 1, ascending=True)
