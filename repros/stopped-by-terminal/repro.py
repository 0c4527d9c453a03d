# /// script
# dependencies = []
# [tool.torchcrash]
# expect = [{ outcome = "hang", role = "child" }]
# ///
"""A decoder in the background sets up its terminal, as ffmpeg does, and is stopped for it."""

import os
import pty
import subprocess
import sys

DECODER = "import os, tty; os.isatty(0) and tty.setcbreak(0)"

pid, keyboard = pty.fork()
if pid == 0:  # this process stands for a shell, and a new process group for its `&`
    subprocess.run([sys.executable, "-c", DECODER], preexec_fn=os.setpgrp, check=True)
    os._exit(0)
sys.exit(os.waitpid(pid, 0)[1] != 0)
