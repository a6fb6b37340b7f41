"""Turns texts into vectors, with the local model or a provider's."""

import asyncio
import math
import os
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from copy import copy
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from cachetools import TTLCache

from perdure.domain.errors import Invalid, NotFound
from perdure.llm import tokens
from perdure.llm.faults import FaultKind, ProviderFault
from perdure.llm.providers import Providers
from perdure.logs import log
from perdure.settings import LOCAL_EMBEDDING

if TYPE_CHECKING:
    from fastembed import TextEmbedding

Vector = list[float]

LOCAL_REPOSITORY = "Xenova/all-MiniLM-L6-v2"
LOCAL_WIDTH = 384
EMBEDDED_TOKENS = 2_000  # Of each text. Well inside hosted models' limits, so no text is refused for its size.
REMOTE_SECONDS = 30
CHECK_SECONDS = 5
CHECK_LIFETIME_SECONDS = 300
MAX_WIDTH = 16_000  # pgvector's.
_NO_LOCAL_RUNTIME = (
    f"{LOCAL_EMBEDDING} needs the package fastembed, which has no build for Python 3.15 or for an Intel Mac. "
    "Set PERDURE_EMBEDDING to a provider's model."
)


class Embedder:
    """Embeds with any model, by its handle."""

    def __init__(self, providers: Providers, cache_dir: Path) -> None:
        self._providers = providers
        self._local = _LocalModel(cache_dir)
        self._checked: TTLCache[str, bool] = TTLCache(1_000, CHECK_LIFETIME_SECONDS)

    def through(self, providers: Providers) -> "Embedder":
        """One for other providers, which shares the local model."""
        changed = copy(self)
        changed._providers, changed._checked = providers, TTLCache(1_000, CHECK_LIFETIME_SECONDS)
        return changed

    def check_handle(self, handle: str) -> None:
        if handle != LOCAL_EMBEDDING and (
            handle.startswith("local/") or self._providers.endpoints.of(handle).dialect == "messages"
        ):
            raise NotFound(f"The embedding model {handle!r} was not found. The built-in one is {LOCAL_EMBEDDING}.")

    async def check(self, handle: str) -> None:
        """Tries a model that is being chosen, and refuses one that cannot work. One that is only down passes."""
        self.check_handle(handle)
        if handle == LOCAL_EMBEDDING and not find_spec("fastembed"):
            raise Invalid(_NO_LOCAL_RUNTIME)
        if handle == LOCAL_EMBEDDING or handle in self._checked:
            return
        try:
            async with asyncio.timeout(CHECK_SECONDS):  # Also for the wait that the provider's limits impose.
                await self._providers.embed(handle, ["test"], CHECK_SECONDS, background=False)
        except ProviderFault as fault:
            if fault.kind in (FaultKind.MISCONFIGURED, FaultKind.UNCLEAR, FaultKind.USELESS_REPLY):
                raise Invalid(f"The embedding model {handle} does not work. {fault}") from None
        except TimeoutError:
            pass
        self._checked[handle] = True

    async def embed(self, handle: str, texts: list[str], *, background: bool = False) -> list[Vector]:
        """Vectors of length 1. Raises ProviderFault."""
        texts = [tokens.head(text, EMBEDDED_TOKENS) for text in texts]
        if handle == LOCAL_EMBEDDING:
            return await self._local.embed(texts, background=background)
        try:
            vectors = await self._providers.embed(handle, texts, REMOTE_SECONDS, background=background)
        except ProviderFault as fault:
            # One text that a model cannot take must not hold up all the others for ever.
            if (len(texts) == 1 and len(texts[0]) < 2) or not await self._blames_the_text(handle, fault):
                raise
            singly = texts if len(texts) > 1 else [texts[0][: len(texts[0]) // 2]]
            return [(await self.embed(handle, [text], background=background))[0] for text in singly]
        if len(vectors) != len(texts) or not all(_is_vector(vector, len(vectors[0])) for vector in vectors):
            raise ProviderFault(FaultKind.USELESS_REPLY, f"{handle} did not answer with one vector for each text.")
        lengths = np.linalg.norm(matrix := np.array(vectors, float), axis=1, keepdims=True)
        return [vector.tolist() for vector in matrix / np.where(lengths > 0, lengths, 1)]

    async def _blames_the_text(self, handle: str, fault: ProviderFault) -> bool:
        if fault.status == 500:  # llama.cpp says so for a long text. If the server is down, this raises too.
            await self._providers.embed(handle, ["test"], REMOTE_SECONDS, background=True)
        return fault.status == 500 or fault.kind in (FaultKind.REJECTED, FaultKind.UNCLEAR, FaultKind.OVERFLOW)


class _LocalModel:
    """Is loaded when it is first needed."""

    def __init__(self, cache_dir: Path) -> None:
        self._cache_dir = cache_dir
        self._model: TextEmbedding | None = None
        self._thread = ThreadPoolExecutor(1, "embedder")  # One, so that embedding leaves cores for turns.
        self._background = ThreadPoolExecutor(1, "background embedder", _yield_to_others)
        self._loading = threading.Lock()

    async def embed(self, texts: list[str], *, background: bool) -> list[Vector]:
        thread = self._background if background else self._thread
        return await asyncio.get_running_loop().run_in_executor(thread, self._embed, texts)

    def _embed(self, texts: list[str]) -> list[Vector]:
        with self._loading:
            self._model = self._model or self._load()
        # One by one: a batch is padded to its longest text, which wastes more than batching saves.
        return [vector.tolist() for vector in self._model.embed(texts, batch_size=1)]

    def _load(self) -> "TextEmbedding":
        if not find_spec("fastembed"):
            raise ProviderFault(FaultKind.MISCONFIGURED, _NO_LOCAL_RUNTIME)
        os.environ.update(ORT_DISABLE_TELEMETRY="1", HF_HUB_DISABLE_TELEMETRY="1")
        from fastembed import TextEmbedding
        from fastembed.common.model_description import ModelSource, PoolingType

        if all(model["model"] != LOCAL_REPOSITORY for model in TextEmbedding.list_supported_models()):
            source = ModelSource(hf=LOCAL_REPOSITORY)
            TextEmbedding.add_custom_model(LOCAL_REPOSITORY, PoolingType.MEAN, True, source, LOCAL_WIDTH)
        try:
            return TextEmbedding(LOCAL_REPOSITORY, cache_dir=str(self._cache_dir / "models"), threads=1)
        except Exception as error:  # The hub's client and the runtime raise many kinds.
            said = f"Could not load {LOCAL_REPOSITORY} from huggingface.co: {error}"
            log.warning(said)
            raise ProviderFault(FaultKind.PASSING, said) from error


def _yield_to_others() -> None:
    if sys.platform == "linux":  # Where a priority belongs to a thread, not to the whole process.
        os.setpriority(os.PRIO_PROCESS, threading.get_native_id(), 19)


def _is_vector(vector: object, width: int) -> bool:
    sized = isinstance(vector, list) and 0 < len(vector) == width <= MAX_WIDTH
    return sized and isinstance(vector, list) and set(map(type, vector)) <= {int, float} and math.isfinite(sum(vector))
