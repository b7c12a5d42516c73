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
from dataclasses import dataclass

_TUNSETIFF = 0x400454CA
_TUN_WITHOUT_HEADER = 0x1001

Trigger = Callable[[bool, int], float]
"""Takes whether a packet is outgoing, and its size. Returns the seconds to cut the link, or 0."""


@dataclass
class Host:
    """A network namespace, and its end of the link.

    Attributes:
        address: Its IPv4 address.
        device: The descriptor of its TUN device.
        enter: The words that run a command there.
        traffic: The bytes sent and received, with headers and repeats.
        trigger: Is shown each packet, until it has cut the link once.
        cut_until: The monotonic time at which the last cut ends, or 0 if there was none.
    """

    address: str
    device: int
    enter: list[str]
    traffic: int = 0
    trigger: Trigger | None = None
    cut_until: float = 0

    def passes(self, outgoing: bool, size: int) -> bool:
        """Count a packet, and return whether this end lets it through."""
        self.traffic += size
        if self.trigger:
            seconds = self.trigger(outgoing, size)
            if seconds:
                self.cut_until = time.monotonic() + seconds
                self.trigger = None
        return time.monotonic() >= self.cut_until


@contextmanager
def network(count: int, delay: float, loss: float) -> Iterator[list[Host]]:
    """Yield so many hosts. The delay in seconds, and the share of packets lost, hold each way."""
    with ExitStack() as stack:
        hosts = [_host(number, stack) for number in range(count)]
        ended = threading.Event()
        relay = threading.Thread(target=_relay, args=(hosts, delay, loss, ended))
        relay.start()
        stack.callback(relay.join)
        stack.callback(ended.set)
        yield hosts


def _host(number: int, stack: ExitStack) -> Host:
    """Make a namespace, which lasts as long as a shell in it waits for input."""
    holder = ["unshare", "--net", "sh", "-c", "echo; read line"]
    process = stack.enter_context(
        subprocess.Popen(holder, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
    )
    process.stdout.readline()
    device = os.open("/dev/net/tun", os.O_RDWR)
    stack.callback(os.close, device)
    fcntl.ioctl(device, _TUNSETIFF, struct.pack("16sH22x", b"slow", _TUN_WITHOUT_HEADER))
    subprocess.run(["ip", "link", "set", "slow", "netns", str(process.pid)], check=True)
    host = Host(f"10.9.0.{number + 1}", device, ["nsenter", f"--target={process.pid}", "--net"])
    steps = f"link set lo up\naddress add {host.address}/24 dev slow\nlink set slow up\n"
    subprocess.run([*host.enter, "ip", "-batch", "-"], input=steps.encode(), check=True)
    return host


def _relay(hosts: list[Host], delay: float, loss: float, ended: threading.Event) -> None:
    """Pass packets between the hosts until the event is set."""
    by_device = {host.device: host for host in hosts}
    by_address = {socket.inet_aton(host.address): host for host in hosts}
    under_way = deque()  # of (time of arrival, device, packet)
    rng = random.Random(0)
    while not ended.is_set():
        wait = max(under_way[0][0] - time.monotonic(), 0) if under_way else delay
        readable, _, _ = select.select(by_device, [], [], wait)
        for device in readable:
            packet = os.read(device, 2**16)
            is_ipv4 = packet[0] >> 4 == 4
            target = by_address.get(packet[16:20])
            if not (is_ipv4 and target):
                continue
            leaves = by_device[device].passes(True, len(packet))
            arrives = target.passes(False, len(packet))
            if leaves and arrives and rng.random() >= loss:
                under_way.append((time.monotonic() + delay, target.device, packet))
        while under_way and under_way[0][0] <= time.monotonic():
            _, device, packet = under_way.popleft()
            os.write(device, packet)
