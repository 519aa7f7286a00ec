"""Hosts in network namespaces of the test's own, or all on loopback where it may not make them."""

import shutil
import subprocess
import uuid

from fl_debias.launch.superlink import free_port

IP = shutil.which("ip") or "/usr/sbin/ip"


def ip(*words):
    subprocess.run([IP, *words], check=True, capture_output=True)


class Network:
    """The hub and the other hosts share one bridge, which leads nowhere else."""

    def __init__(self, hub, *others):
        self.hub, self.tag, self.made = hub, uuid.uuid4().hex[:6], []
        hosts = (hub, *others)
        try:
            self._build(hosts)
        except (OSError, subprocess.CalledProcessError):
            self.close()
        self.is_real = bool(self.made)
        self.addresses = {
            host: f"10.77.0.{number}" if self.is_real else "127.0.0.1"
            for number, host in enumerate(hosts, 1)
        }
        self.port, self.other_port = free_port(), free_port()

    def _build(self, hosts):
        for host in hosts:
            ip("netns", "add", self._name(host))
            self.made.append(host)
            ip("-n", self._name(host), "link", "set", "lo", "up")
        hub = ("-n", self._name(self.hub))
        ip(*hub, "link", "add", "eth0", "type", "bridge")
        for number, host in enumerate(hosts, 1):
            if host != self.hub:
                peer = ("peer", "name", "eth0", "netns", self._name(host))
                ip(*hub, "link", "add", f"port{number}", "type", "veth", *peer)
                ip(*hub, "link", "set", f"port{number}", "master", "eth0", "up")
            ip("-n", self._name(host), "address", "add", f"10.77.0.{number}/24", "dev", "eth0")
            self.plug(host, True)

    def _name(self, host):
        return f"fld-{self.tag}-{host}"

    def on(self, host):
        """The words that run a command there."""
        return (IP, "netns", "exec", self._name(host)) if self.is_real else ()

    def plug(self, host, is_in):
        ip("-n", self._name(host), "link", "set", "eth0", "up" if is_in else "down")

    def close(self):
        while self.made:
            ip("netns", "delete", self._name(self.made.pop()))
