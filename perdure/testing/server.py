"""A real Perdure in a throwaway folder, for tests."""

import os
import shutil
import tempfile
from collections.abc import Mapping
from pathlib import Path

from perdure.domain.models.providers import PROVIDERS
from perdure.embedded.server import HOST, ServerProcess
from perdure.embedded.service import free_port
from perdure.testing.model import ScriptedModel

_OWN_SETTINGS = (
    "PERDURE_",
    "OPENAI_",
    "ANTHROPIC_",
    "OLLAMA_",
    *(each.key_variable for each in PROVIDERS.values() if each.key_variable),
    "AZURE_OPENAI_",
)


def isolated_environment() -> dict[str, str]:
    """This process's environment, less what would lead a test to a real database or a real provider."""
    return {k: v for k, v in os.environ.items() if not k.startswith(_OWN_SETTINGS) or k == "PERDURE_CACHE_DIR"}


class Server(ServerProcess):
    """A real Perdure, Postgres and Temporal in a throwaway folder, talking to a scripted model.

    It has `url` and `temporal_address`, and `kill()` and `start()` for testing crashes.
    """

    _COMMAND = "serve"

    def __init__(self, model: ScriptedModel, environment: Mapping[str, str] | None = None) -> None:
        scripted = {**model.environment, "PERDURE_EMBEDDING": "openai/scripted-embedding-256"}
        data_dir = Path(tempfile.mkdtemp(prefix="perdure-"))
        super().__init__(
            data_dir, free_port(), {**isolated_environment(), **scripted, **(environment or {})}, self._COMMAND
        )

    def __exit__(self, *_: object) -> None:
        self.stop()
        shutil.rmtree(self.data_dir)

    @property
    def temporal_address(self) -> str:
        return f"{HOST}:{(self.data_dir / 'temporal.port').read_text()}"
