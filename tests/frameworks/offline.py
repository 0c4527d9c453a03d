"""Keeping the frameworks off the network.

Ray asks the clouds' metadata addresses as it starts, even with its usage statistics off, and has no
setting against that. So the functions that ask are replaced in the installed copy.
"""

import re
import socket
import sys

VARIABLES = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # or Ray finds its own address by a route outwards
    "AWS_EC2_METADATA_DISABLED": "true",  # for pyarrow
    "HF_HUB_OFFLINE": "1",
    "GLOO_SOCKET_IFNAME": "lo",
}
METADATA_ADDRESS = re.compile(
    rb"169\.254\.\d|metadata\.google|100\.100\.100\.200|168\.63\.129\.16|fd00:ec2:"
)
# Each of Ray's Python files that has such an address: the function that asks, and its new answer.
# gRPC, in Ray's binaries, has Google's too, for credentials and a resolver that Ray does not use.
ASKING = {
    "_common/usage/usage_lib.py": ("get_cloud_from_metadata_requests", "unknown"),
    "_private/accelerators/tpu.py": ("_get_tpu_metadata", None),
    "_private/test_utils.py": ("_terminate_ec2_instance", None),
}
NOT_ASKING = {"experimental/sandbox/config.py"}  # a list of addresses to block


def require_only_loopback():
    interfaces = [name for _, name in socket.if_nameindex()]
    if interfaces != ["lo"]:
        sys.exit(
            f"No job was run: this network has {', '.join(interfaces)}, and may have only lo."
            " scripts/test-frameworks makes such a network."
        )


def switch_off_metadata_requests(ray):
    """`ray` is the folder of the installed package."""
    for path in ray.rglob("*.py"):
        name = path.relative_to(ray).as_posix()
        is_known = name in ASKING or name in NOT_ASKING
        if not is_known and METADATA_ADDRESS.search(path.read_bytes()):
            sys.exit(f"No job was run: {path} has a metadata address. List it in {__file__}.")
    for name, (function, answer) in ASKING.items():
        path = ray / name
        source = path.read_text()
        if f"\ndef {function}(" not in source:
            sys.exit(f"No job was run: {path} no longer has {function}. Update {__file__}.")
        replacement = f"\n\ndef {function}(*args, **kwargs):\n    return {answer!r}\n"
        if not source.endswith(replacement):
            path.unlink()  # an installer may have linked it to its cache
            path.write_text(source + replacement)
