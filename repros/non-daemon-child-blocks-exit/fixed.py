# /// script
# dependencies = []
# [tool.torchcrash]
# ///
"""The environment is closed whatever happens."""

import multiprocessing


def serve(pipe):
    while (action := pipe.recv()) is not None:
        pipe.send({"score": action})


context = multiprocessing.get_context("fork")
ours, theirs = context.Pipe()
context.Process(target=serve, args=(theirs,)).start()
try:
    ours.send(1)
    print(ours.recv()["score"])
finally:
    ours.send(None)
