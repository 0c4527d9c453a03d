"""Run by `unshare -rn`: serves on 192.0.2.1 and on loopback, and runs a command beside that.

It prints the name of each message that arrived at either.
"""

import fcntl
import select
import socket
import struct
import subprocess
import sys

SIOCSIFFLAGS, SIOCSIFADDR, IFF_UP = 0x8914, 0x8916, 1
FAR, PORT = "192.0.2.1", 8000

with socket.socket() as control:
    fcntl.ioctl(control, SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", IFF_UP))
    address = struct.pack("16sH2x4s16x", b"lo:1", socket.AF_INET, socket.inet_aton(FAR))
    fcntl.ioctl(control, SIOCSIFADDR, address)
streams, datagrams = (
    socket.create_server(("", PORT), backlog=1000),
    socket.socket(type=socket.SOCK_DGRAM),
)
datagrams.bind(("", PORT))
status = subprocess.run(sys.argv[1:]).returncode
while ready := select.select([streams, datagrams], [], [], 0)[0]:
    source = datagrams if datagrams in ready else streams.accept()[0]
    print("arrived:", source.recv(100).decode())
sys.exit(status)
