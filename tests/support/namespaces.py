"""Runs a test's program on a network of its own, which leaves the machine's network alone."""

import os
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import msgspec

from tests.support.cluster import run
from tests.support.selection import skip_if_quick


def sh(script, host=()):
    subprocess.run([*host, "sh", "-ec", script], check=True)


def new_bridge(address):
    """The network that `new_host` joins, on which this namespace has the address."""
    sh("ip link set lo up; ip link add bridge0 type bridge")
    sh(f"ip address add {address}/24 dev bridge0; ip link set bridge0 up")


@contextmanager
def new_host(name, address):
    """Yields the words that run a command there. UCX finds its devices in /sys."""
    hold = "mount -t sysfs sysfs /sys && echo up && exec cat"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(["unshare", "--net", "--mount", "sh", "-c", hold], **pipes) as holder:
        assert holder.stdout.readline() == b"up\n"
        host = ("nsenter", "--target", str(holder.pid), "--net", "--mount", "--wd")
        sh(f"ip link add name {name} type veth peer name eth0 netns {holder.pid}")
        sh(f"ip link set dev {name} master bridge0 up")
        sh(f"ip link set lo up; ip address add {address}/24 dev eth0; ip link set eth0 up", host)
        yield host


@contextmanager
def cut(host, peer, only=""):
    """Packets vanish without a word, as they do when a cable is pulled."""
    rules = f"""table ip cut {{
        chain incoming {{ type filter hook input priority 0; ip saddr {peer} {only} drop; }}
        chain outgoing {{ type filter hook postrouting priority 0; ip daddr {peer} {only} drop; }}
    }}"""
    subprocess.run([*host, "nft", "-f", "-"], input=rules, text=True, check=True)
    try:
        yield
    finally:
        sh("nft delete table ip cut", host)


def open_ports(host):
    """The listening addresses that its network reaches."""
    lines = run([*host, "ss", "--no-header", "--listening", "--tcp", "--numeric"], 60).stdout
    addresses = [line.split()[3] for line in lines.splitlines()]
    return [address for address in addresses if not address.startswith("127.0.0.1:")]


def run_isolated(module, *arguments, env=None):
    """Gives the JSON on the program's last line. Nothing that it started can outlive it."""
    skip_if_quick()
    unshare = ["unshare", "--map-root-user", "--net", "--pid", "--mount-proc", "--kill-child"]
    # UCX finds its devices in /sys.
    prepare = ["sh", "-ec", 'mount -t sysfs sysfs /sys; ip link set lo up; exec "$@"', "sh"]
    done = run(
        [*unshare, *prepare, sys.executable, "-m", module, *map(str, arguments)],
        cwd=Path(__file__).parents[2],
        env=os.environ | (env or {}),
        timeout=300,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return msgspec.json.decode(done.stdout.splitlines()[-1])
