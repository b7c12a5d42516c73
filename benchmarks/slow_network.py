"""Network namespaces joined by a link that delays, loses and can be cut. It needs root and ``ip``.

Packets pass through this process by TUN devices, so the kernel needs no netem.
"""

import fcntl
import os
import random
import select
import socket
import struct
import subprocess
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field

_TUNSETIFF, _TUN_WITHOUT_HEADER = 0x400454CA, 0x1001


@dataclass
class Host:
    address: str
    device: int
    enter: list[str]  # the words that run a command there
    sent: int = 0  # in bytes, with headers and repeats
    received: int = 0
    cut_until: float = 0
    cut_when: Callable[[bool, int], float] = lambda outgoing, size: 0
    """Is shown each packet. Returns the seconds for which to cut the link, from that one on."""
    cuts: list[float] = field(default_factory=list)

    def passes(self, outgoing: bool, size: int) -> bool:
        self.sent, self.received = (
            self.sent + size * outgoing,
            self.received + size * (not outgoing),
        )
        if seconds := self.cut_when(outgoing, size):
            self.cut_until, self.cut_when = time.monotonic() + seconds, Host.cut_when
            self.cuts.append(seconds)
        return time.monotonic() >= self.cut_until


@contextmanager
def network(count: int, delay: float, loss: float) -> Iterator[list[Host]]:
    """``delay`` is in seconds, and ``loss`` a share of the packets. Both hold in each direction."""
    with ExitStack() as stack:
        hosts = [_host(number, stack) for number in range(count)]
        relay = threading.Thread(
            target=_relay, args=(hosts, delay, loss, ended := threading.Event())
        )
        relay.start()
        stack.callback(relay.join)
        stack.callback(ended.set)
        yield hosts


def _host(number: int, stack: ExitStack) -> Host:
    holder = ["unshare", "--net", "sh", "-c", "echo; read line"]
    process = stack.enter_context(subprocess.Popen(holder, stdin=-1, stdout=-1))
    process.stdout.readline()
    stack.callback(os.close, device := os.open("/dev/net/tun", os.O_RDWR))
    fcntl.ioctl(device, _TUNSETIFF, struct.pack("16sH22x", b"slow", _TUN_WITHOUT_HEADER))
    subprocess.run(["ip", "link", "set", "slow", "netns", str(process.pid)], check=True)
    host = Host(f"10.9.0.{number + 1}", device, ["nsenter", f"--target={process.pid}", "--net"])
    steps = f"link set lo up\naddress add {host.address}/24 dev slow\nlink set slow up\n"
    subprocess.run([*host.enter, "ip", "-batch", "-"], input=steps.encode(), check=True)
    return host


def _relay(hosts: list[Host], delay: float, loss: float, ended: threading.Event) -> None:
    by_device = {host.device: host for host in hosts}
    by_address = {socket.inet_aton(host.address): host for host in hosts}
    under_way, draw = deque(), random.Random(0).random
    while not ended.is_set():
        wait = max(under_way[0][0] - time.monotonic(), 0) if under_way else delay
        for device in select.select(by_device, [], [], wait)[0]:
            packet = os.read(device, 2**16)
            if packet[0] >> 4 == 4 and (target := by_address.get(packet[16:20])):
                ends = (
                    by_device[device].passes(True, len(packet)),
                    target.passes(False, len(packet)),
                )
                if all(ends) and draw() >= loss:
                    under_way.append((time.monotonic() + delay, target.device, packet))
        while under_way and under_way[0][0] <= time.monotonic():
            os.write(*under_way.popleft()[1:])
