# /// script
# dependencies = ["torch"]
# [tool.torchcrash]
# needs = "distributed"
# nproc = 1
# ///
"""The engine drops the variable that says torchrun runs the store."""

import datetime
import os
import socket

import torch.distributed as dist

os.environ["GLOO_SOCKET_IFNAME"] = "lo"
with socket.socket() as free:
    free.bind(("127.0.0.1", 0))
    address = f"tcp://127.0.0.1:{free.getsockname()[1]}"

os.environ.pop("TORCHELASTIC_USE_AGENT_STORE", None)
patience = datetime.timedelta(seconds=60)
dist.init_process_group("gloo", address, patience, world_size=1, rank=0)
dist.destroy_process_group()
