from temporalio.api.common.v1 import Payload
from temporalio.converter import PayloadCodec


class Reversed(PayloadCodec):
    async def encode(self, payloads):
        return [Payload(metadata={"encoding": b"reversed"}, data=p.SerializeToString()[::-1]) for p in payloads]

    async def decode(self, payloads):
        return [Payload.FromString(payload.data[::-1]) for payload in payloads]


REVERSED = Reversed()
