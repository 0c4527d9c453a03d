# /// script
# dependencies = []
# [tool.torchcrash]
# ///
"""The library releases the GIL while it waits."""

import ctypes
import threading

library = ctypes.CDLL(None)
thread, closing = ctypes.c_ulong(), threading.Event()


@ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_void_p)
def log(_):
    closing.wait()
    print("closing")


def close():
    closing.set()
    library.pthread_join(thread, None)


library.pthread_create(ctypes.byref(thread), None, log, None)
close()
