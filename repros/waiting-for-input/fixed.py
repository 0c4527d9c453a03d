# /// script
# dependencies = []
# [tool.torchcrash]
# ///
"""The answer is given beforehand."""

import os

keyboard, terminal = os.openpty()  # as in a detached tmux session
os.dup2(terminal, 0)


def open_tracker(mode=None):
    return mode or input("No account found. (1) log in (2) stay offline: ")


print(open_tracker(mode="offline"))
