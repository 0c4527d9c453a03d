# /// script
# dependencies = []
# [tool.torchcrash]
# expect = [{ outcome = "hang", output = "KeyError" }]
# ///
"""The script raises before it has closed its environment, whose process waits for an action."""

import multiprocessing


def serve(pipe):
    while (action := pipe.recv()) is not None:
        pipe.send({"score": action})


context = multiprocessing.get_context("fork")
ours, theirs = context.Pipe()
context.Process(target=serve, args=(theirs,)).start()
ours.send(1)
print(ours.recv()["reward"])  # raises, so the next line never runs
ours.send(None)
