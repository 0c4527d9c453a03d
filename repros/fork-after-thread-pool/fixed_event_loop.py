# /// script
# dependencies = []
# [tool.torchcrash]
# ///
"""Each process makes a loop of its own, at its first use."""

import asyncio
import functools
import multiprocessing
import os
import threading


@functools.cache
def client(pid):
    loop = asyncio.new_event_loop()  # as s3fs and gcsfs keep one
    threading.Thread(target=loop.run_forever, daemon=True).start()
    return loop


def fetch(key):
    loop = client(os.getpid())
    return asyncio.run_coroutine_threadsafe(asyncio.sleep(0, key), loop).result()


print(fetch("header.csv"))  # starts the loop's thread in the parent
reader = multiprocessing.get_context("fork").Process(target=fetch, args=["part-0.csv"])
reader.start()
reader.join()
