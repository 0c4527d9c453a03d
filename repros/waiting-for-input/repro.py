# /// script
# dependencies = []
# [tool.torchcrash]
# expect = [{ outcome = "hang", role = "main", frame = "open_tracker" }]
# ///
"""A tracker asks a question on a terminal that nobody watches."""

import os

keyboard, terminal = os.openpty()  # as in a detached tmux session
os.dup2(terminal, 0)


def open_tracker(mode=None):
    return mode or input("No account found. (1) log in (2) stay offline: ")


print(open_tracker())  # nobody will answer
