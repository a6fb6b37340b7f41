"""A local chat model, served by llama.cpp."""

import os
import subprocess
from pathlib import Path

import httpx2

from perdure.domain.errors import SetupError
from perdure.domain.ids import digest
from perdure.embedded.service import HOST, Service

# Apache-2.0, trained to call tools, and at 2.5 GB quick enough on a laptop's processor. It does not think aloud first.
DEFAULT_MODEL = "unsloth/Qwen3-4B-Instruct-2507-GGUF"
DEFAULT_QUANTIZATION = "Q4_K_M"
CONTEXT_TOKENS = 16_384


def weights(name: str, cache_dir: Path) -> Path:
    """Takes the path of a .gguf file, or a repository on the hub, with `:QUANTIZATION` if it has several."""
    if name.lower().endswith(".gguf"):
        if not (path := Path(name).expanduser().resolve()).is_file():
            raise SetupError(f"There is no file {path}.")
        return path
    repository, _, wanted = name.partition(":")
    link = cache_dir / "models" / f"{digest(name)[:16]}.gguf"  # So that a later start needs no network.
    if not link.exists():
        downloaded = _download(repository, wanted, link.parent)
        link.unlink(missing_ok=True)
        link.symlink_to(downloaded)
    return link


def _download(repository: str, wanted: str, folder: Path) -> str:
    os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
    from huggingface_hub import hf_hub_download, list_repo_files

    try:
        every = [
            file
            for file in list_repo_files(repository)
            if file.endswith(".gguf") and "mmproj" not in file and "-of-" not in file
        ]
        chosen = [file for file in every if (wanted or DEFAULT_QUANTIZATION).lower() in file.lower()] or (
            [] if wanted else every
        )
        if chosen:
            return hf_hub_download(repository, min(chosen, key=len), cache_dir=folder)
    except Exception as error:  # The hub's client raises many kinds.
        cause = (str(error).strip().splitlines() or [type(error).__name__])[0]
        raise SetupError(
            f"Could not download {repository} from huggingface.co: {cause}\n"
            "Check the name and the network, and try again. Or fetch a .gguf file yourself, and use local/PATH.gguf."
        ) from error
    kind = f" of the kind {wanted}" if wanted else ""
    raise SetupError(f"{repository} has no single .gguf file{kind}. It has: {', '.join(every) or 'none'}.")


class Llama(Service):
    name = "llama-server"
    model_id: str
    model_path: Path

    @property
    def marker(self) -> str:
        return f"--slot-save-path {self.folder}"

    @property
    def url(self) -> str:
        return f"http://{HOST}:{self.port}/v1"

    def launch(self) -> subprocess.Popen[bytes]:
        self.folder.mkdir(exist_ok=True)
        return self.spawn(
            *(
                self.programs / self.name,
                "--model",
                self.model_path,
                "--alias",
                self.model_id,
                "--slot-save-path",
                self.folder,
            ),
            *("--host", HOST, "--port", str(self.port), "--ctx-size", str(CONTEXT_TOKENS), "--parallel", "1"),
            *("--jinja", "--offline", "--no-webui", "--no-slots"),
            env={"HOME": str(self.folder)},
        )

    def is_ready(self) -> bool:
        try:
            return httpx2.get(f"{self.url}/health", timeout=2, trust_env=False, verify=False).is_success
        except httpx2.HTTPError:
            return False
