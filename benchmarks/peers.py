"""Other servers to measure beside kvrelay, given by their program or their URL."""

import os
import shlex
import subprocess
from collections.abc import AsyncIterator, Callable, Iterator, Sequence
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Annotated, Any, NamedTuple

from typer import Option

from benchmarks import servers
from benchmarks.command import publishable
from benchmarks.errors import BenchError
from benchmarks.load.client import Client, connect
from benchmarks.report.results import Report

LlamaServer = Annotated[Path | None, Option(help="llama.cpp's server, built natively.")]
LlamaArgs = Annotated[
    list[str] | None, Option(help="Its options. Repeat this to try several; the best counts.")
]


class Contender(NamedTuple):
    """One way to set up a server. A family's result is the best of its set-ups."""

    family: str
    setting: str
    start: Callable[[], AbstractAsyncContextManager[Client]]

    @property
    def name(self) -> str:
        return f"{self.family} ({self.setting})" if self.setting else self.family


@asynccontextmanager
async def _client_of(
    start: Callable[..., AbstractAsyncContextManager[servers.Server]], *words: Any, **options: Any
) -> AsyncIterator[Client]:
    async with start(*words, **options) as server:
        yield server.client


def ours(
    family: str, setting: str, model: str, cores: Sequence[int], *words: str, **options: object
) -> Contender:
    name = f"{family} ({setting})" if setting else family
    start = partial(_client_of, servers.kvrelay, model, cores, *words, name=name, **options)
    return Contender(family, setting, start)


@dataclass(frozen=True)
class Peers:
    llama_server: LlamaServer = None
    gguf: Annotated[Path | None, Option(help="The model for it, as BF16.")] = None
    gguf_q8: Annotated[Path | None, Option(help="The model for it, as Q8_0.")] = None
    llama_args: LlamaArgs = None
    vllm: Annotated[Path | None, Option(help="The `vllm` program of a CPU build.")] = None
    vllm_args: Annotated[list[str] | None, Option(help="As --llama-args.")] = None
    peer: Annotated[
        list[str] | None, Option(metavar="NAME=URL", help="A running server. Pin it yourself.")
    ] = None

    def contenders(
        self, report: Report, model: str, cores: Sequence[int], streams: int, context: int
    ) -> list[Contender]:
        """Set up for `streams` requests at once, of up to `context` tokens each."""
        files = {"llama.cpp BF16": self.gguf, "llama.cpp Q8_0": self.gguf_q8}
        if bool(self.llama_server) != any(files.values()):
            raise BenchError("--llama-server and --gguf (or --gguf-q8) go together.")
        found: list[Contender] = []
        if self.llama_server:
            ggufs = {family: file for family, file in files.items() if file}
            program, tries = self.llama_server, self.llama_args
            found += llama_cpp(report, program, ggufs, tries, cores, streams, context)
        if self.vllm:
            _check_files(self.vllm)
            found += _settings(
                "vLLM",
                self.vllm_args,
                [self.vllm, "serve", model, "--max-model-len", context],
                cores,
                VLLM_CPU_OMP_THREADS_BIND=",".join(map(str, cores)),
                VLLM_CPU_KVCACHE_SPACE="2",
                VLLM_NO_USAGE_STATS="1",
                VLLM_HOST_IP="127.0.0.1",
                PATH=f"{self.vllm.absolute().parent}:{os.environ.get('PATH', '')}",
            )
        for given in self.peer or []:
            name, named, url = given.partition("=")
            if not named:
                raise BenchError("--peer takes NAME=URL.")
            found.append(Contender(name, "", partial(_running, url, model)))
        return found


def llama_cpp(
    report: Report,
    program: Path,
    files: dict[str, Path],
    tries: list[str] | None,
    cores: Sequence[int],
    streams: int,
    context: int,
) -> list[Contender]:
    """A family for each of the GGUF files, with each of `tries` as a setting."""
    _check_files(program, *files.values())
    report.versions["llama.cpp"] = _version(program)
    sizes = ["-t", len(cores), "-np", streams, "-c", streams * context]
    return [
        contender
        for family, file in files.items()
        for contender in _settings(family, tries, [program, "-m", file, *sizes], cores)
    ]


def _settings(
    family: str, tries: list[str] | None, argv: list[object], cores: Sequence[int], **env: str
) -> Iterator[Contender]:
    for args in tries or [""]:
        start = partial(_client_of, servers.server, family, [*argv, *split(args)], cores, env)
        yield Contender(family, publishable(args), start)


def _check_files(*paths: Path) -> None:
    for path in paths:
        if not path.is_file():
            raise BenchError(f"{path} is not a file.")


def split(args: str) -> list[str]:
    try:
        return shlex.split(args)
    except ValueError as error:
        raise BenchError(f"Cannot split the options {args!r}: {error}.") from None


@asynccontextmanager
async def _running(url: str, model: str) -> AsyncIterator[Client]:
    async with connect(url) as client:
        await client.find_model(model)
        yield client


def _version(program: Path) -> str:
    said = subprocess.run([program.absolute(), "--version"], capture_output=True, text=True)
    lines = (said.stdout + said.stderr).splitlines()
    return next((line for line in lines if line.startswith("version")), "unknown")
