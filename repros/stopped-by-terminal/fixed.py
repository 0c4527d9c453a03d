# /// script
# dependencies = []
# [tool.torchcrash]
# ///
"""The decoder gets no terminal."""

import os
import pty
import subprocess
import sys

DECODER = "import os, tty; os.isatty(0) and tty.setcbreak(0)"

pid, keyboard = pty.fork()
if pid == 0:  # this process stands for a shell, and a new process group for its `&`
    command = [sys.executable, "-c", DECODER]
    subprocess.run(command, stdin=subprocess.DEVNULL, preexec_fn=os.setpgrp, check=True)
    os._exit(0)
sys.exit(os.waitpid(pid, 0)[1] != 0)
