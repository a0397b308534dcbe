"""Real Valkey and SeaweedFS servers on loopback, which tests can freeze, kill and restart."""

import json
import os
import shutil
import signal
import subprocess
import time
from contextlib import contextmanager
from pathlib import Path
from urllib.parse import quote

import boto3
import valkey
from botocore.config import Config

from benchmarks.servers import free_port
from tests.support.selection import skip_if_quick

# Without credentials, boto3 would go and ask a cloud's metadata address for them.
os.environ["AWS_EC2_METADATA_DISABLED"] = "true"

TOOLS = Path(__file__).parents[2] / ".tools" / "bin"
HOST = "127.0.0.1"


def find_program(*names):
    search = f"{os.environ.get('PATH', '')}{os.pathsep}{TOOLS}"
    for name in names:
        if path := shutil.which(name, path=search):
            return path
    raise FileNotFoundError(f"{' or '.join(names)} must be on PATH or in {TOOLS}")


def free_ports(count):
    ports = set()
    while len(ports) < count:
        ports.add(free_port())
    return list(ports)


def certificate(folder, subject=f"IP:{HOST}"):
    """A self-signed certificate, which is its own authority, and its key."""
    folder.mkdir(parents=True, exist_ok=True)
    cert, key = folder / "cert.pem", folder / "key.pem"
    command = "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 2 -subj /CN=test"
    files = ["-addext", f"subjectAltName={subject}", "-keyout", key, "-out", cert]
    openssl = find_program("openssl")
    subprocess.run([openssl, *command.split(), *files], check=True, capture_output=True)
    return cert, key


class Server:
    """A process that keeps its ports across restarts. Use it in a `with` statement."""

    environment = {}

    def __init__(self, folder, command):
        skip_if_quick()
        folder.mkdir(parents=True, exist_ok=True)
        self.folder = folder
        self.command = [str(word) for word in command]
        self.process = None

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *_):
        self.kill()

    def start(self):
        log = self.folder / "server.log"
        with log.open("a") as output:
            self.process = subprocess.Popen(
                self.command,
                cwd=self.folder,
                env=os.environ | self.environment,
                stdout=output,
                stderr=subprocess.STDOUT,
            )
        deadline = time.monotonic() + 90
        while True:
            try:
                return self.ping()
            except Exception as error:
                if self.process.poll() is not None or time.monotonic() > deadline:
                    self.kill()
                    raise RuntimeError(f"no server:\n{log.read_text()[-2000:]}") from error
                time.sleep(0.05)

    def kill(self):
        self.process.kill()
        self.process.wait()

    @contextmanager
    def frozen(self):
        self.process.send_signal(signal.SIGSTOP)
        os.waitpid(self.process.pid, os.WUNTRACED)
        try:
            yield
        finally:
            self.process.send_signal(signal.SIGCONT)


class Valkey(Server):
    """`options` holds the settings that point a node at it; `client` is the test's own."""

    def __init__(self, folder, password=None, tls=None):
        """`tls` is what `certificate` returns; the URL then names a TLS port."""
        self.port, tls_port = free_ports(2)
        command = [find_program("valkey-server", "redis-server"), "--bind", HOST]
        command += ["--port", self.port, "--save", ""]
        login = f":{quote(password, safe='')}@" if password else ""
        self.url = f"valkey://{login}{HOST}:{self.port}"
        if password:
            command += ["--requirepass", password]
        if tls:
            command += ["--tls-port", tls_port, "--tls-auth-clients", "no"]
            command += ["--tls-cert-file", tls[0], "--tls-key-file", tls[1]]
            self.url = f"valkeys://{login}{HOST}:{tls_port}"
        self.options = {"remote_cache": self.url}
        self.client = valkey.Valkey(HOST, self.port, password=password, socket_timeout=30)
        super().__init__(folder, command)

    def ping(self):
        self.client.ping()


class SeaweedFS(Server):
    """An S3 server that checks signatures. `options` and `client` are as for `Valkey`."""

    access_key, secret, bucket = "test-access", "test-s3-secret", "kv-cache"
    # Growing more than one volume at a time stalls the first writes for seconds.
    environment = {"WEED_MASTER_VOLUME_GROWTH_COPY_1": "1"}

    def __init__(self, folder, tls=None):
        parts = ["master.port", "volume.port", "filer.port", "s3.port"]
        parts += [f"{part}.grpc" for part in parts] + (["s3.port.https"] if tls else [])
        self.ports = ports = dict(zip(parts, free_ports(len(parts)), strict=True))
        command = [find_program("weed"), "server", "-dir=.", f"-ip={HOST}", f"-ip.bind={HOST}"]
        command += [f"-{part}={port}" for part, port in ports.items()]
        command += ["-s3", "-s3.config=s3.json", f"-s3.ip.bind={HOST}", "-s3.port.iceberg=0"]
        command += ["-master.telemetry=false", "-master.volumeSizeLimitMB=256", "-volume.max=32"]
        command += ["-master.peers=none", "-volume.minFreeSpace=0"]
        command += ["-filer.localSocket=filer.sock", "-s3.localSocket=s3.sock"]
        if tls:
            command += [f"-s3.cert.file={tls[0]}", f"-s3.key.file={tls[1]}"]
            self.tls_endpoint = f"https://{HOST}:{ports['s3.port.https']}"
        super().__init__(folder, command)
        keys = {"accessKey": self.access_key, "secretKey": self.secret}
        identity = {"name": "test", "credentials": [keys], "actions": ["Admin"]}
        (folder / "s3.json").write_text(json.dumps({"identities": [identity]}))
        self.endpoint = f"http://{HOST}:{ports['s3.port']}"
        self.url = f"s3://{self.access_key}:{self.secret}@{self.bucket}"
        self.options = {"remote_cache": self.url, "remote_cache_endpoint": self.endpoint}
        self.client = boto3.Session(self.access_key, self.secret, region_name="us-east-1").client(
            "s3", endpoint_url=self.endpoint, config=Config(retries={"total_max_attempts": 1})
        )

    def kill(self):
        super().kill()
        for port in self.ports.values():
            for leftover in Path("/tmp").glob(f"seaweedfs-*-{port}.sock"):
                leftover.unlink(missing_ok=True)

    def ping(self):
        if not self.client.list_buckets()["Buckets"]:
            self.client.create_bucket(Bucket=self.bucket)
        # Once it has a volume, it holds writes back until it has been up for about 15 s.
        for _ in range(2):
            self.client.put_object(Bucket=self.bucket, Key="ready", Body=b"ready")
