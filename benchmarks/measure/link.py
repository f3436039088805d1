"""Two network namespaces with a delay between them, for kernels that lack netem. It needs Linux, root and `ip`.

Each namespace has a TUN device, and a thread relays packets between the two. Both vanish with this process.
"""

import ctypes
import fcntl
import os
import select
import struct
import subprocess
import threading
import time
from collections import deque
from concurrent.futures import ThreadPoolExecutor
from typing import Any

INTERFACE = "link0"
ADDRESSES = "192.0.2.1", "192.0.2.2"
_LARGEST_PACKET = 65535  # the relay shares the ranks' cores, so it should handle few packets
_CLONE_NEWNET = 0x40000000
_TUNSETIFF = 0x400454CA
_BARE_IP_PACKETS = 0x1001  # IFF_TUN | IFF_NO_PI


def _enter_namespace(address: str) -> int:
    """Moves this thread into a new namespace, and returns the file of its device."""
    if ctypes.CDLL(None, use_errno=True).unshare(_CLONE_NEWNET):
        raise OSError(ctypes.get_errno(), "a network namespace can't be made. That needs root")
    device = os.open("/dev/net/tun", os.O_RDWR)
    fcntl.ioctl(device, _TUNSETIFF, struct.pack("16sH22x", INTERFACE.encode(), _BARE_IP_PACKETS))
    settings = f"link set lo up\naddr add {address}/24 dev {INTERFACE}\nlink set {INTERFACE} mtu {_LARGEST_PACKET} up\n"
    subprocess.run(["ip", "-batch", "-"], input=settings, text=True, check=True)
    return device


class DelayedLink:
    def __init__(self, seconds: float) -> None:
        """`seconds` is the delay in each direction."""
        self._nodes = [ThreadPoolExecutor(1) for _ in ADDRESSES]  # a process starts in its parent thread's namespace
        places = zip(self._nodes, ADDRESSES, strict=True)
        first, second = (node.submit(_enter_namespace, address).result() for node, address in places)
        threading.Thread(target=_relay, args=({first: second, second: first}, seconds), daemon=True).start()

    def start(self, node: int, command: list[str], **options: Any) -> "subprocess.Popen[Any]":
        return self._nodes[node].submit(lambda: subprocess.Popen(command, **options)).result()


def _relay(peers: dict[int, int], seconds: float) -> None:
    in_flight: deque[tuple[float, int, bytes]] = deque()
    while True:
        wait = max(0, in_flight[0][0] - time.monotonic()) if in_flight else None
        for device in select.select(peers, [], [], wait)[0]:
            in_flight.append((time.monotonic() + seconds, peers[device], os.read(device, _LARGEST_PACKET)))
        while in_flight and in_flight[0][0] <= time.monotonic():
            _, device, packet = in_flight.popleft()
            os.write(device, packet)
