"""Finds or downloads the GGUF file of a local chat model."""

import os
from pathlib import Path

from perdure.domain.errors import SetupError
from perdure.domain.ids import digest

# Apache-2.0, trained to call tools, and at 2.5 GB quick enough on a laptop's processor. It does not think aloud first.
DEFAULT_MODEL = "unsloth/Qwen3-4B-Instruct-2507-GGUF"
DEFAULT_QUANTIZATION = "Q4_K_M"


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
