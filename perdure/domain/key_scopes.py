"""The parts of what a full key can do. The CLI's help shows them, so this imports nothing heavy."""

from enum import StrEnum


class KeyScope(StrEnum):
    READ = "read"
    SEND = "send"
    APPROVE = "approve"
