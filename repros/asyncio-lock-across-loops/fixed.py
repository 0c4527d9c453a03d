# /// script
# dependencies = []
# requires-python = ">=3.10"
# [tool.torchcrash]
# ///
"""The threads share a lock that is made for threads."""

import asyncio
import threading
import time

lock = threading.Lock()


async def act():
    with lock:
        time.sleep(0.5)


arms = [threading.Thread(target=lambda: asyncio.run(act())) for _ in range(2)]
for arm in arms:
    arm.start()
for arm in arms:
    arm.join()
