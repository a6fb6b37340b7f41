"""Ties a method to the signature that workflows call it by."""

from collections.abc import Awaitable, Callable
from typing import TypeVar

from temporalio import activity

from perdure.domain.runs.activities import A, Activity, R

S = TypeVar("S")
Method = Callable[[S, A], Awaitable[R]]


def implements(signature: Activity[A, R]) -> Callable[[Method[S, A, R]], Method[S, A, R]]:
    """As `activity.defn`, but mypy refuses a method that does not fit the signature."""
    return activity.defn(name=signature.name)
