# /// script
# dependencies = []
# [tool.torchcrash]
# expect = [{ outcome = "hang", role = "main", frame = "close" }]
# ///
"""A library joins its thread with the GIL held, and that thread calls back into Python."""

import ctypes
import threading

library = ctypes.PyDLL(None)  # its calls keep the GIL, as those of an extension do by default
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
