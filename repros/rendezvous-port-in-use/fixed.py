# /// script
# dependencies = ["torch"]
# [tool.torchcrash]
# needs = "distributed"
# ///
"""The system picks a free port."""

import os
import socket

import torch.distributed as dist

os.environ["GLOO_SOCKET_IFNAME"] = "lo"
earlier_job = socket.create_server(("127.0.0.1", 0))
port = 0
store = dist.TCPStore("127.0.0.1", port, world_size=1, is_master=True)
dist.init_process_group("gloo", store=store, rank=0, world_size=1)
dist.destroy_process_group()
