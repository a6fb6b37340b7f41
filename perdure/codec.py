"""Keeps a payload that the operator's codec cannot decode from wedging the workflow that it was sent to."""

from collections.abc import Sequence
from contextlib import suppress

from temporalio.api.common.v1 import Payload
from temporalio.converter import PayloadCodec, SerializationContext, WithSerializationContext

from perdure.domain.runs.signals import UNDECODABLE

_MARK = Payload(metadata={"encoding": b"json/plain"}, data=UNDECODABLE)


class TolerantCodec(PayloadCodec, WithSerializationContext):
    """Puts a mark in the place of such a payload. The mark is JSON of no shape that we take, so it is refused."""

    def __init__(self, codec: PayloadCodec) -> None:
        self._codec = codec

    def with_context(self, context: SerializationContext) -> "TolerantCodec":
        if isinstance(self._codec, WithSerializationContext):
            return TolerantCodec(self._codec.with_context(context))
        return self

    async def encode(self, payloads: Sequence[Payload]) -> list[Payload]:
        return await self._codec.encode(payloads)

    async def decode(self, payloads: Sequence[Payload]) -> list[Payload]:
        with suppress(Exception):
            return await self._codec.decode(payloads)
        # If the codec itself is down, as when its key service is, this raises too, and Temporal tries again later.
        await self._codec.decode(await self._codec.encode([_MARK]))
        return [decoded for payload in payloads for decoded in await self._decode_or_mark(payload)]

    async def _decode_or_mark(self, payload: Payload) -> list[Payload]:
        with suppress(Exception):
            return await self._codec.decode([payload])
        return [_MARK]
