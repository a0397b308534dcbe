"""Real kvrelay processes, started as a user starts them.

    with serve(tiny_model(), transfer="pull", decode=2) as cluster:
        cluster.client.completions.create(model=cluster.model, prompt=[5, 6, 7])
        cluster.wait_idle()

Keywords are options: `max_model_len=256` is `--max-model-len 256`, and None leaves one out.
The output of a process is printed when it ends, so pytest shows it for a test that failed.
"""

import os
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager, suppress
from functools import cached_property
from pathlib import Path

import httpx
import psutil
from prometheus_client.parser import text_string_to_metric_families

from benchmarks.servers import free_port
from kvrelay.secret import saved_for
from tests.support.selection import skip_if_quick
from tests.support.stacks import all_stacks, note_stacks_if_timed_out

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
KVRELAY = (sys.executable, "-P", "-m", "kvrelay")
START_SECONDS = 180
CACHE_TOKENS = 8192
"""Holds the whole context of SmolLM2."""
PLAIN_HTTP = {"trust_env": False, "verify": False}
"""Keeps an httpx client from reading the system's certificates, which is slow."""


def wait_until(condition, timeout=60, what=None):
    """Poll until `condition()` is true, and return its value."""
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        if time.monotonic() > deadline:
            raise AssertionError(f"waited {timeout} s for {what or condition}\n{all_stacks()}")
        time.sleep(0.05)
    return value


def flags(**options):
    words = []
    for name, value in options.items():
        name = name.replace("_", "-")
        if isinstance(value, bool):
            words.append(f"--{name}" if value else f"--no-{name}")
        elif value is not None:
            words += [f"--{name}", str(value)]
    return words


def kvrelay(*words, env=None, **how):
    """Run a command that ends by itself."""
    return run([*KVRELAY, *map(str, words)], START_SECONDS, env=os.environ | (env or {}), **how)


def run(command, timeout, **how):
    """Like subprocess.run with captured text, but a command that hangs shows its stacks."""
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, **pipes | how) as process:
        try:
            output = process.communicate(timeout=timeout)
        except BaseException as error:
            note_stacks_if_timed_out(error)
            process.kill()
            raise
    return subprocess.CompletedProcess(command, process.returncode, *output)


def is_alive(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


class Metrics:
    """One scrape. `metrics(name, **labels)` is the sum of the samples that match."""

    def __init__(self, text):
        self.samples = [
            s for family in text_string_to_metric_families(text) for s in family.samples
        ]

    def __call__(self, name, **labels):
        return sum(
            s.value for s in self.samples if s.name == name and labels.items() <= s.labels.items()
        )


class Service:
    """One `kvrelay` process that listens on a port."""

    def __init__(self, process, log_file, model, options):
        self.process = process
        self.pid = process.pid
        self.model = options.get("served_model_name") or str(model)
        self.port = options["port"]
        self.url = f"http://{options.get('host', '127.0.0.1')}:{self.port}"
        self._options = options
        self._log_file = log_file

    @property
    def log(self):
        return Path(self._log_file).read_text(errors="replace")

    @cached_property
    def secret(self):
        return self._options.get("cluster_secret")

    @cached_property
    def client(self):
        import openai  # It takes a second, which programs that only start services are spared.

        key = self._options.get("api_key") or "none"
        return openai.OpenAI(base_url=f"{self.url}/v1", api_key=key, max_retries=0, timeout=120)

    def async_client(self):
        import openai

        return openai.AsyncOpenAI(
            base_url=f"{self.url}/v1", api_key=self.client.api_key, max_retries=0, timeout=120
        )

    @cached_property
    def http(self):
        """An httpx client that carries the cluster secret."""
        headers = {"Authorization": f"Bearer {self.secret}"} if self.secret else {}
        return httpx.Client(base_url=self.url, headers=headers, timeout=60, **PLAIN_HTTP)

    def healthy(self):
        assert self.process.poll() is None, f"ended with {self.process.returncode}:\n{self.log}"
        with suppress(httpx.TransportError):
            return httpx.get(f"{self.url}/health", **PLAIN_HTTP).is_success
        return False

    def wait_healthy(self):
        wait_until(self.healthy, START_SECONDS, f"{self.url} to be healthy")

    def metrics(self, node=None):
        """This service's metrics or, asked of a proxy, those of the node with that id."""
        url = self.node(node)["url"] if node else self.url
        return Metrics(self.http.get(f"{url}/metrics").raise_for_status().text)

    def nodes(self):
        """What a proxy's /cluster lists, by id."""
        nodes = self.http.get("/cluster").raise_for_status().json()["nodes"]
        return {node["id"]: node for node in nodes}

    def node(self, name):
        return self.nodes()[name]

    def pid_of(self, name):
        return self.node(name)["pid"]

    def wait_ready(self, *names, other_than=()):
        """Until these nodes are ready, in processes other than the pids given."""

        def ready():
            up = [n for n in self.nodes().values() if n["pid"] not in other_than]
            return set(names) <= {n["id"] for n in up if n["state"] == "ready"}

        wait_until(ready, START_SECONDS, f"{names} to be ready")

    def wait_idle(self, timeout=20):
        """Until no live node holds anything. The timeout is below a lease's, so expiry fails."""
        deadline = time.monotonic() + timeout
        idle_since = None
        # The figures may be up to a second old, so one look proves nothing.
        while idle_since is None or time.monotonic() - idle_since < 0.6:
            busy = [
                node
                for node in self.nodes().values()
                if node["state"] != "down"
                and (node["running"] or node["waiting"] or node["kv_blocks_in_use"])
            ]
            assert not busy or time.monotonic() < deadline, f"still held: {busy}"
            idle_since = None if busy else idle_since or time.monotonic()
            time.sleep(0.05)

    def descendants(self):
        with suppress(psutil.NoSuchProcess):
            return psutil.Process(self.pid).children(recursive=True)
        return []

    def services_and_ranks(self):
        """Its descendants, without those that serve them, such as the sandbox's."""
        ours = {"kvrelay.service", "node.rank_main"}
        found = []
        for process in self.descendants():
            with suppress(psutil.NoSuchProcess):
                found += [process] * bool(ours.intersection(process.cmdline()))
        return found

    def stop(self):
        if self.process.poll() is None:
            family = self.descendants()
            self.process.send_signal(signal.SIGINT)
            self.process.send_signal(signal.SIGCONT)
            with suppress(subprocess.TimeoutExpired):
                self.process.wait(15)
            self.process.kill()
            self.process.wait()
            for process in family:
                with suppress(psutil.NoSuchProcess):
                    process.kill()
        for client in ("client", "http"):
            if client in vars(self):
                vars(self).pop(client).close()


class Cluster(Service):
    """`kvrelay serve`. `pid` is the launcher's."""

    @cached_property
    def secret(self):
        return wait_until(saved_for(self.port).exists) and saved_for(self.port).read_text().strip()

    @property
    def proxy_pid(self):
        return next(p.pid for p in psutil.Process(self.pid).children() if "proxy" in p.cmdline())

    @contextmanager
    def restarts_held_back(self):
        """A node that is killed inside stays dead until the block is left."""
        self.process.send_signal(signal.SIGSTOP)
        try:
            yield
        finally:
            self.process.send_signal(signal.SIGCONT)

    def wait_healthy(self):
        super().wait_healthy()
        # The launcher prints its greeting, and forgets --expect-nodes, once it has seen that too.
        if self._options.get("log_level", "info") in ("debug", "info"):
            wait_until(lambda: "Ready after" in self.log, what="the launcher to be ready")


@contextmanager
def service(command, model, *, wait=True, env=None, cwd=None, program=KVRELAY, **options):
    """`kvrelay proxy`, `prefill` or `decode`. A proxy without nodes needs `wait=False`.

    `program` replaces the words before the command, such as to enter a network namespace.
    """
    skip_if_quick()
    options = {"port": free_port()} | options
    if command != "proxy":
        tokens = max(CACHE_TOKENS, options.get("max_model_len") or 0)
        options = {"kv_cache_tokens": tokens} | options
    if command in ("prefill", "decode"):
        options = {"threads": 1, "nixl_devices": "lo"} | options
    else:  # The default's routes depend on measured speeds. `disaggregate=None` asks for it.
        options = {"disaggregate": "always"} | options
    with tempfile.NamedTemporaryFile(suffix=".log") as log:
        process = subprocess.Popen(
            [*program, command, str(model), *flags(**options)],
            env=os.environ | (env or {}),
            cwd=cwd,
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
        )
        running = (Cluster if command == "serve" else Service)(process, log.name, model, options)
        try:
            if wait:
                running.wait_healthy()
            yield running
        except Exception as error:
            note_stacks_if_timed_out(error)
            raise
        finally:
            running.stop()
            print(f"--- kvrelay {command} on port {running.port} ---\n{running.log[-20000:]}")


def serve(model, **options):
    """`kvrelay serve`, healthy and with every node joined."""
    return service("serve", model, **options)
