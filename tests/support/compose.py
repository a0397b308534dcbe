"""Runs docker-compose.yml without Docker, on Linux's namespaces. This takes root.

Commands, environment, volumes and health checks come from `docker-compose config`, and the user
and the rest of the environment from the Dockerfile. This machine's programs stand in for images.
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
from pathlib import Path

import psutil

from tests.support.cluster import wait_until
from tests.support.servers import find_program

ROOT = Path(__file__).parents[2]
DOCKERFILE = (ROOT / "Dockerfile").read_text().replace("\\\n", " ")
UID = int(re.search(r"^USER (\d+)", DOCKERFILE, re.MULTILINE)[1])
AS_USER = ["setpriv", f"--reuid={UID}", f"--regid={UID}", "--clear-groups", "--no-new-privs"]


def config(folder, settings="", *words):
    """What Compose makes of our file, with these lines as its .env."""
    shutil.copy(ROOT / "docker-compose.yml", folder)
    if settings:
        (folder / ".env").write_text(settings)
    command = [find_program("docker-compose"), *words, "config", "--format", "json"]
    return json.loads(subprocess.check_output(command, cwd=folder, env={"HOME": str(folder)}))


def ip(words):
    subprocess.run(["ip", *words.split()], check=True)


@dataclass
class Container:
    name: str
    service: dict
    network: str
    address: str
    log_file: Path
    environment: dict = None
    process: subprocess.Popen = None

    @property
    def main(self):
        """The service's own process, below `unshare` and the container's init."""
        (init,) = psutil.Process(self.process.pid).children()
        return init.children()[0]

    def exec(self, *words):
        """As `docker compose exec`."""
        enter = ["nsenter", f"--target={self.main.pid}", "--all", "--root", "--wd", *AS_USER]
        return subprocess.run(
            [*enter, *words], env=self.environment, capture_output=True, text=True
        )

    def healthy(self):
        assert self.process.poll() is None, self.log_file.read_text()
        with suppress(ValueError, IndexError, psutil.Error):  # it is still being set up
            if self.main.uids().real == UID:
                return self.exec(*self.service["healthcheck"]["test"][1:]).returncode == 0
        return False

    def inside_network(self, function):
        """Call a function from this container's network."""

        def entered():
            with open(f"/run/netns/{self.network}") as namespace:
                assert ctypes.CDLL(None).setns(namespace.fileno(), 0) == 0
            return function()

        with ThreadPoolExecutor(1) as thread:
            return thread.submit(entered).result()


class Project:
    def __init__(self, folder, description, stack):
        self.containers = {}
        self._folder = folder
        self._services = description["services"]
        self._stack = stack
        self._switch = self._network()
        ip(f"-n {self._switch} link add br0 up type bridge")
        (folder / "hosts").write_text("127.0.0.1 localhost\n")
        (folder / "host.conf").write_text("multi on\n")
        (folder / "passwd").write_text(f"kvrelay:x:{UID}:{UID}::/home/kvrelay:/bin/sh\n")

    def volume(self, name):
        path = self._folder / "volumes" / name
        path.mkdir(mode=0o700, parents=True, exist_ok=True)
        os.chown(path, UID, UID)
        return path

    def start(self, service):
        """Start one more replica of a service, under a host name of its own."""
        number = len(self.containers) + 2
        name, network = f"{service}-{secrets.token_hex(3)}", self._network()
        container = Container(
            name,
            self._services[service],
            network,
            f"172.30.0.{number}",
            self._folder / f"{name}.log",
        )
        ip(f"-n {self._switch} link add v{number} type veth peer name eth0 netns {network}")
        ip(f"-n {self._switch} link set v{number} master br0 up")
        ip(f"-n {network} address add {container.address}/24 dev eth0")
        ip(f"-n {network} link set eth0 up")
        ip(f"-n {network} route add default via 172.30.0.1")
        with (self._folder / "hosts").open("a") as hosts:
            hosts.write(f"{container.address} {name}\n{container.address} {service}\n")
        self._launch(container)
        self.containers[name] = container
        return container

    def wait_healthy(self):
        for container in self.containers.values():
            wait_until(container.healthy, 180, f"{container.name} to be healthy")

    def _network(self):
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
        else:
            programs = Path(find_program(command[0])).parent
        environment |= {"PATH": f"{programs}:/usr/sbin:/usr/bin:/sbin:/bin"}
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
            f"mkdir proc; mkdir -p tmp home/kvrelay; chmod 1777 tmp; chown {UID} home/kvrelay",
            "mount -t proc proc proc",
            f"mount -t tmpfs -o size={service.get('shm_size', '64m')} shm dev/shm",
            f"chroot . env --chdir=/home/kvrelay {shlex.join([*AS_USER, *command])}",
            "exit $?",  # keeps this shell as the container's init
        ]
        isolate = ["unshare", "--pid", "--ipc", "--mount", "--uts", "--kill-child"]
        with container.log_file.open("w") as log:
            container.process = subprocess.Popen(
                ["ip", "netns", "exec", container.network, *isolate, "sh", "-ec", "\n".join(steps)],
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
