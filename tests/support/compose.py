"""Runs docker-compose.yml without Docker, on Linux's namespaces. This takes root.

Commands, environment, volumes, networks and health checks come from `docker-compose config`, and
the user and the rest of the environment from the Dockerfile. This machine's programs stand in for
images, and a network namespace with one bridge for each network stands in for the Docker host.
"""

import ctypes
import json
import os
import re
import secrets
import shlex
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import psutil

from tests.support.cluster import wait_until
from tests.support.servers import find_program

ROOT = Path(__file__).parents[2]
DOCKERFILE = (ROOT / "Dockerfile").read_text().replace("\\\n", " ")
UID = int(re.search(r"^USER (\d+)", DOCKERFILE, re.MULTILINE)[1])
AS_USER = ["setpriv", f"--reuid={UID}", f"--regid={UID}", "--clear-groups", "--no-new-privs"]
# The entry point of Valkey's image starts the server as a user of its own.
VALKEY_ENTRY = '#!/bin/sh\nexec setpriv --reuid=999 --regid=999 --clear-groups "$@"\n'


def config(folder, settings="", *words):
    """What Compose makes of our file, with these lines as its .env."""
    shutil.copy(ROOT / "docker-compose.yml", folder)
    if settings:
        (folder / ".env").write_text(settings)
    command = [find_program("docker-compose"), *words, "config", "--format", "json"]
    text = subprocess.check_output(command, cwd=folder, env={"HOME": str(folder)}, text=True)
    return json.loads(text.replace("$$", "$"))  # it prints a plain $ as the file spells it


def ip(words):
    subprocess.run(["ip", *words.split()], check=True)


def inside(namespace, function):
    """Call a function from a network namespace."""

    def entered():
        with open(f"/run/netns/{namespace}") as file:
            assert ctypes.CDLL(None).setns(file.fileno(), 0) == 0
        return function()

    with ThreadPoolExecutor(1) as thread:
        return thread.submit(entered).result()


@dataclass
class Container:
    name: str
    service: dict
    namespace: str
    addresses: dict
    """By network."""
    log_file: Path
    environment: dict = None
    process: subprocess.Popen = None

    @property
    def main(self):
        """The service's own process, below `unshare` and the container's init."""
        (init,) = psutil.Process(self.process.pid).children()
        return init.children()[0]

    @property
    def as_user(self):
        """Our image names a user. Valkey's starts as root."""
        return AS_USER if "build" in self.service else []

    def exec(self, *words):
        """As `docker compose exec`."""
        enter = ["nsenter", f"--target={self.main.pid}", "--all", "--root", "--wd", *self.as_user]
        return subprocess.run(
            [*enter, *words], env=self.environment, capture_output=True, text=True
        )

    def healthy(self):
        assert self.process.poll() is None, self.log_file.read_text()
        with suppress(ValueError, IndexError, psutil.Error):  # it is still being set up
            if self.main.uids().real != 0:
                return self.exec(*self.service["healthcheck"]["test"][1:]).returncode == 0
        return False

    def listening(self):
        """The address and port of each TCP socket on which the container listens."""
        words = ["ip", "netns", "exec", self.namespace, "ss", "-Hltn"]
        lines = subprocess.check_output(words, text=True).splitlines()
        found = (line.split()[3].rpartition(":") for line in lines)
        return {(address, int(port)) for address, _, port in found}


class Project:
    def __init__(self, folder, description, stack):
        self.containers = {}
        self._folder = folder
        self._services = description["services"]
        self._stack = stack
        self.host = self._namespace()
        self._networks = {}
        for number, (name, network) in enumerate(description["networks"].items()):
            subnet, options = f"172.30.{number}", network.get("driver_opts", {})
            interface = options.get("com.docker.network.container_iface_prefix", "eth") + "0"
            self._networks[name] = subnet, interface, network.get("internal", False)
            ip(f"-n {self.host} link add br-{name} up type bridge")
            # Docker gives the host an address even on an internal network, unless told not to.
            if options.get("com.docker.network.bridge.inhibit_ipv4") != "true":
                ip(f"-n {self.host} address add {subnet}.1/24 dev br-{name}")
        (folder / "hosts").write_text("127.0.0.1 localhost\n")
        (folder / "host.conf").write_text("multi on\n")
        (folder / "passwd").write_text(f"kvrelay:x:{UID}:{UID}::/home/kvrelay:/bin/sh\n")
        (folder / "docker-entrypoint.sh").write_text(VALKEY_ENTRY)

    def volume(self, name):
        path = self._folder / "volumes" / name
        path.mkdir(mode=0o700, parents=True, exist_ok=True)
        os.chown(path, UID, UID)
        return path

    def start(self, service):
        """Start one more replica of a service, under a host name of its own."""
        for needed, how in self._services[service].get("depends_on", {}).items():
            if how["condition"] == "service_healthy":
                self.wait_healthy(needed)
        number = len(self.containers) + 2
        name, own = f"{service}-{secrets.token_hex(3)}", self._namespace()
        container = Container(name, self._services[service], own, {}, self._folder / f"{name}.log")
        for network in container.service.get("networks", ()):
            subnet, interface, internal = self._networks[network]
            container.addresses[network], outer = f"{subnet}.{number}", f"{network}{number}"
            ip(f"-n {self.host} link add {outer} type veth peer name {interface} netns {own}")
            ip(f"-n {self.host} link set {outer} master br-{network} up")
            ip(f"-n {own} address add {subnet}.{number}/24 dev {interface}")
            ip(f"-n {own} link set {interface} up")
            if not internal:
                ip(f"-n {own} route add default via {subnet}.1")
        for key, value in container.service.get("sysctls", {}).items():
            inside(own, partial(Path("/proc/sys", *key.split(".")).write_text, value))
        address = next(iter(container.addresses.values()), "127.0.0.1")
        with (self._folder / "hosts").open("a") as hosts:
            hosts.write(f"{address} {name}\n{address} {service}\n")
        self._launch(container)
        self.containers[name] = container
        return container

    def wait_healthy(self, service=""):
        for name, container in self.containers.items():
            if name.startswith(service):
                wait_until(container.healthy, 180, f"{name} to be healthy")

    def _namespace(self):
        name = f"kvrelay-{secrets.token_hex(4)}"
        ip(f"netns add {name}")
        self._stack.callback(ip, f"netns delete {name}")
        ip(f"-n {name} link set lo up")
        return name

    def _launch(self, container):
        service, command = container.service, container.service["command"]
        programs = Path(sys.executable).parent
        environment = {"HOME": "/home/kvrelay"}
        if "build" in service:
            command = json.loads(re.search(r"^ENTRYPOINT (.*)", DOCKERFILE, re.M)[1]) + command
            pairs = re.search(r"^ENV (.*)", DOCKERFILE, re.M)[1].split()
            environment |= dict(pair.split("=", 1) for pair in pairs)
            environment["PYTHONPATH"] = str(ROOT)  # The one checkout that a container sees.
        else:
            programs = Path(find_program("valkey-server")).parent
        environment |= {"PATH": f"{programs}:/image:/usr/sbin:/usr/bin:/sbin:/bin"}
        container.environment = environment | service.get("environment", {})

        system = map(Path, ("/usr", "/bin", "/sbin", "/lib", "/lib64", "/etc", "/dev", "/sys"))
        ours = (Path(sys.base_prefix), ROOT, programs.parent)
        binds = [(path, path) for path in (*system, *ours) if path.exists() and path != Path("/")]
        binds += [(self.volume(v["source"]), v["target"]) for v in service.get("volumes", [])]
        (root := self._folder / container.name).mkdir()
        steps = [
            f"hostname {container.name}",
            f"mount -t tmpfs -o mode=755 root {root}",
            f"cd {root}",
        ]
        for source, target in binds:
            source, target = shlex.quote(str(source)), shlex.quote(f".{target}")
            steps.append(f"mkdir -p {target}; mount --rbind {source} {target}")
        steps += [f"mount --bind ../{file} etc/{file}" for file in ("hosts", "host.conf", "passwd")]
        steps += [
            f"mount -o remount,bind,ro .{volume['target']}"
            for volume in service.get("volumes", [])
            if volume.get("read_only")
        ]
        steps += [
            "install -D ../docker-entrypoint.sh image/docker-entrypoint.sh",
            f"mkdir proc; mkdir -p tmp home/kvrelay; chmod 1777 tmp; chown {UID} home/kvrelay",
            "mount -t proc proc proc",
            f"mount -t tmpfs -o size={service.get('shm_size', '64m')} shm dev/shm",
            f"chroot . env --chdir=/home/kvrelay {shlex.join([*container.as_user, *command])}",
            "exit $?",  # keeps this shell as the container's init
        ]
        isolate = ["unshare", "--pid", "--ipc", "--mount", "--uts", "--kill-child"]
        script = "\n".join(steps)
        with container.log_file.open("w") as log:
            container.process = subprocess.Popen(
                ["ip", "netns", "exec", container.namespace, *isolate, "sh", "-ec", script],
                env=container.environment,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
            )
        self._stack.callback(
            lambda: print(f"--- {container.name}\n{container.log_file.read_text()}")
        )
        self._stack.callback(container.process.wait)
        self._stack.callback(container.process.kill)


@contextmanager
def project(folder, settings):
    assert os.geteuid() == 0, "making namespaces takes root"
    with ExitStack() as stack:
        yield Project(folder, config(folder, settings), stack)
