"""Which addresses altered code may reach: loopback, and the job's own servers."""

import errno
import ipaddress
import socket
import struct
from collections.abc import Iterable, Iterator

from pytest_torchcrash import debug
from pytest_torchcrash.capture.linux import sockets
from pytest_torchcrash.runs.containment.changes import Refused
from pytest_torchcrash.runs.containment.stopped_call import StoppedCall

_FAMILY, _PORT = struct.Struct("H"), struct.Struct("!2xH")
_LOCAL_FAMILIES = (socket.AF_UNSPEC, socket.AF_UNIX, socket.AF_NETLINK)
_HOST_BYTES: dict[int, slice] = {socket.AF_INET: slice(4, 8), socket.AF_INET6: slice(8, 24)}
_MESSAGE = struct.Struct("qI52x")  # an mmsghdr, which starts with an address and its size
_ADDRESS_BYTES, _MAX_MESSAGES = 128, 1024


def address_of(call: StoppedCall) -> bytes:
    return _address(call, call.pointer("address"), call.integer("size"))


def addresses_of_messages(call: StoppedCall) -> Iterator[bytes]:
    for number in range(min(call.integer("count", 1), _MAX_MESSAGES)):
        raw = call.read(call.pointer("message") + number * _MESSAGE.size, _MESSAGE.size)
        yield _address(call, *_MESSAGE.unpack(raw.ljust(_MESSAGE.size, b"\0")))


def socket_path(address: bytes) -> bytes:
    """Empty unless it is that of a Unix socket in a folder."""
    if _family(address) != socket.AF_UNIX:
        return b""
    return address[_FAMILY.size :].partition(b"\0")[0]


def unix_address(path: bytes) -> bytes:
    return _FAMILY.pack(socket.AF_UNIX) + path


def check_family(address: bytes) -> None:
    """Packets of another kind would pass by the check of each address."""
    if _family(address) not in (*_LOCAL_FAMILIES, *_HOST_BYTES):
        raise Refused(errno.ENETUNREACH, f"a socket of family {_family(address)}")


def check_destination(address: bytes, tids: Iterable[int]) -> None:
    """Ranks meet at the address of the machine's name, so the job's own ports are allowed there."""
    check_family(address)
    family = _family(address)
    if family not in _HOST_BYTES:
        return
    whole = address.ljust(_ADDRESS_BYTES, b"\0")
    host, (port,) = ipaddress.ip_address(whole[_HOST_BYTES[family]]), _PORT.unpack_from(whole)
    if isinstance(host, ipaddress.IPv6Address) and host.ipv4_mapped:
        host = host.ipv4_mapped
    if host.is_loopback or host.is_unspecified:
        return
    code = errno.ENETUNREACH
    if _is_this_machine(host):
        # Port 0 reaches nobody. getaddrinfo connects to it, to learn the route.
        if not port or any(port in sockets.listening_ports(tid) for tid in tids):
            return
        code = errno.ECONNREFUSED  # so that a rank tries again
    raise Refused(code, f"a connection to {host}, port {port}")


def _is_this_machine(host: ipaddress.IPv4Address | ipaddress.IPv6Address) -> bool:
    family = socket.AF_INET if host.version == 4 else socket.AF_INET6
    with debug.ignoring(OSError), socket.socket(family, socket.SOCK_DGRAM) as trial:
        trial.connect((str(host), 1))  # which sends nothing
        return ipaddress.ip_address(trial.getsockname()[0]) == host
    return False


def _address(call: StoppedCall, pointer: int, size: int) -> bytes:
    return call.read(pointer, min(size, _ADDRESS_BYTES)) if pointer and size > 0 else b""


def _family(address: bytes) -> int:
    return int(_FAMILY.unpack_from(address.ljust(_FAMILY.size, b"\0"))[0])
