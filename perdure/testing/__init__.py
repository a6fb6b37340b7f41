"""Test agents on the real runtime, with only the model scripted. docs/testing.md shows how."""

from perdure.testing.model import ScriptedModel
from perdure.testing.script import Answer, Call, Fault, ModelRequest, Script, Turn
from perdure.testing.server import Server

__all__ = ["Answer", "Call", "Fault", "ModelRequest", "Script", "ScriptedModel", "Server", "Turn"]
