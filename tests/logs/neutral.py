"""A filter for make_samples.sh: neutral paths and host names. Arguments: WORK VENV VENV."""

import os
import re
import socket
import sys

if __name__ == "__main__":
    work, *venvs = sys.argv[1:]
    names = {work: "/home/user/project", **dict.fromkeys(venvs, "/home/user/venv")}
    names |= {sys.base_prefix: "/usr", os.path.expanduser("~"): "/home/user"}
    names |= dict.fromkeys(filter(None, os.environ.get("PYTHONPATH", "").split(":")), "/opt/lib")
    data = sys.stdin.buffer.read()
    for name, neutral in names.items():
        data = data.replace(name.encode(), neutral.encode())
    host = re.escape(socket.gethostname()).encode()
    sys.stdout.buffer.write(re.sub(rb"\b%s\b" % host, b"node1", data))
