"""How the files of many messages share the readers."""

import asyncio
from base64 import b64encode

from perdure.domain.runs.attachments import SentFile
from perdure.domain.runs.messages import Message, Role
from perdure.memory.attachments import with_files


def send(agent_id, count, content):
    files = [SentFile(name=f"{number}.txt", data=b64encode(content).decode()) for number in range(count)]
    return asyncio.create_task(with_files(agent_id, Message(role=Role.USER, parts=[]), files))


def test_small_files_start_no_process_and_one_file_does_not_wait_for_whole_messages():
    async def scenario():
        started = asyncio.Queue()
        loop = asyncio.get_running_loop()
        start_process = loop.subprocess_exec

        def counted(*args, **options):
            started.put_nowait(args)
            return start_process(*args, **options)

        loop.subprocess_exec = counted
        crowd = [send(f"agent-{number}", 20, b"twelve bytes") for number in range(8)]
        assert (await send("ninth", 1, b"twelve bytes")).files[0].text == "twelve bytes"
        assert not any(task.done() for task in crowd)
        assert {len(message.files) for message in await asyncio.gather(*crowd)} == {20}
        assert started.empty()

        large = b"A line.\n" * 10_000
        crowd = [send(f"agent-{number}", 20, large) for number in range(4)]
        for _ in crowd:
            await started.get()
        assert (await send("ninth", 1, large)).files[0].text == large.decode().strip()
        assert not any(task.done() for task in crowd)
        for task in crowd:
            task.cancel()
        await asyncio.gather(*crowd, return_exceptions=True)

    asyncio.run(scenario())
