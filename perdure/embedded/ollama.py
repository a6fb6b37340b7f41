"""A local chat model, served by an Ollama of our own. Its builds use each processor's vector instructions.

conda-forge's llama.cpp is built without them, and writes at a tenth of the speed.
"""

import hashlib
import os
import shutil
import subprocess
import time
from contextlib import suppress
from functools import cached_property
from pathlib import Path

import httpx2

from perdure.domain.base import Json
from perdure.domain.errors import SetupError
from perdure.domain.ids import digest
from perdure.embedded import chat_template
from perdure.embedded.service import HOST, START_SECONDS, Service

_SAMPLING = {"temp": "temperature", "top_p": "top_p", "top_k": "top_k", "min_p": "min_p"}


class Ollama(Service):
    """Our own Ollama, which serves one GGUF file."""

    name = "ollama"
    model_path: Path

    @property
    def marker(self) -> str:
        return f"{self.folder}/"

    @property
    def url(self) -> str:
        return f"http://{HOST}:{self.port}"

    @cached_property
    def model_id(self) -> str:
        """Ollama's name for the model. It changes with the file, and with how we set it up."""
        with self.model_path.open("rb") as file:  # Not by its time, which Ollama sets. Hashing all of it takes seconds.
            size = file.seek(0, os.SEEK_END)
            samples = [os.pread(file.fileno(), 4096, size * part // 64).hex() for part in range(64)]
        return digest(str(self.model_path), size, samples, chat_template.TOOL_TURNS)[:16]

    def launch(self) -> subprocess.Popen[bytes]:
        self.folder.mkdir(exist_ok=True)
        # `serve` takes no arguments, so only the path that it is run by can say whose it is.
        (program := self.folder / self.name).unlink(missing_ok=True)
        program.symlink_to(self.programs / self.name)
        settings = {"HOST": f"{HOST}:{self.port}", "NO_CLOUD": "1", "KEEP_ALIVE": "-1", "NUM_PARALLEL": "1"}
        settings["MODELS"] = str(self.folder / "models")
        environment = {f"OLLAMA_{name}": value for name, value in settings.items()}
        return self.spawn(program, "serve", env={**environment, "HOME": str(self.folder)})

    def is_ready(self) -> bool:
        return self._answers("show", model=self.model_id)

    def wait_until_ready(self) -> None:
        deadline = time.monotonic() + START_SECONDS
        while not self._answers("version"):
            if self.is_down() or time.monotonic() > deadline:
                raise self.failure()
            time.sleep(0.03)
        if not self.is_ready():
            self._add_model()

    def _add_model(self) -> None:
        """Registers the file in place of any earlier one, by a link, since Ollama's own import would copy it."""
        metadata = chat_template.metadata_of(self.model_path)
        with self.model_path.open("rb") as file:
            checksum = hashlib.file_digest(file, "sha256").hexdigest()
        shutil.rmtree(self.folder / "models", ignore_errors=True)
        (blobs := self.folder / "models" / "blobs").mkdir(parents=True)
        (blobs / f"sha256-{checksum}").symlink_to(self.model_path.resolve())
        sampling = {ours: metadata.get(f"general.sampling.{theirs}") for theirs, ours in _SAMPLING.items()}
        parameters = {name: value for name, value in sampling.items() if value is not None}
        model = {"files": {"model.gguf": f"sha256:{checksum}"}, "parameters": parameters, "stream": False}
        self._ask("create", model="trial", **model)
        if "tools" not in (self._ask("show", model="trial").get("capabilities") or ()):
            model["template"] = chat_template.with_tools(metadata)
        self._ask("create", model=self.model_id, **model)

    def _answers(self, route: str, **body: object) -> bool:
        with suppress(SetupError):
            return bool(self._ask(route, **body))
        return False

    def _ask(self, route: str, **body: object) -> Json:
        try:
            answer = httpx2.request(
                "POST" if body else "GET",
                f"{self.url}/api/{route}",
                json=body or None,
                timeout=START_SECONDS,
                trust_env=False,
                verify=False,
            )
            if answer.is_success:
                return dict(answer.json())
            cause = answer.text
        except (httpx2.HTTPError, ValueError) as error:
            cause = str(error)
        raise SetupError(f"Ollama could not set up {self.model_path}: {cause}")
