# /// script
# dependencies = []
# [tool.torchcrash]
# expect = [{ outcome = "hang", role = "child", frame = "fetch" }]
# ///
"""A forked reader hands a call to an event loop whose thread stayed behind in its parent."""

import asyncio
import functools
import multiprocessing
import threading


@functools.cache
def client():
    loop = asyncio.new_event_loop()  # as s3fs and gcsfs keep one
    threading.Thread(target=loop.run_forever, daemon=True).start()
    return loop


def fetch(key):
    return asyncio.run_coroutine_threadsafe(asyncio.sleep(0, key), client()).result()


print(fetch("header.csv"))  # starts the loop's thread in the parent
reader = multiprocessing.get_context("fork").Process(target=fetch, args=["part-0.csv"])
reader.start()
reader.join()
