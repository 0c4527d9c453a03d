# /// script
# dependencies = []
# requires-python = ">=3.10"
# [tool.torchcrash]
# expect = [{ outcome = "hang", role = "main" }]
# ///
"""One thread releases an asyncio.Lock, and the loop of the thread that waits is never woken."""

import asyncio
import threading
import time

lock = asyncio.Lock()


async def act():
    async with lock:  # the second thread waits here, and its loop sleeps through the release
        time.sleep(0.5)


arms = [threading.Thread(target=lambda: asyncio.run(act())) for _ in range(2)]
for arm in arms:
    arm.start()
for arm in arms:
    arm.join()
