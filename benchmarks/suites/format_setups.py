"""Quantizes, loads and scores each set-up of `kvrelay bench formats`. None of that is timed."""

import asyncio
import hashlib
import tempfile
from collections.abc import Iterator
from contextlib import AbstractAsyncContextManager, AsyncExitStack, contextmanager
from pathlib import Path

from api.model.files import ModelError, ModelFiles
from api.settings import ServiceSettings
from benchmarks import machine, servers
from benchmarks.errors import BenchError
from benchmarks.report.results import Report, stderr
from benchmarks.suites.format_options import FormatOptions
from benchmarks.suites.perplexity import Scorer, shown
from engine.errors import StartupError

BF16, FP8_KV = "bf16", "bf16 with fp8 KV"
"""Every other set-up is named for its format."""
WORKER = "benchmarks.workers.bare_runner"
AT_ONCE = 2
"""Each holds a whole model, so more would run out of memory sooner than out of cores."""


def unquantized_folder(model: str) -> Path:
    """Where the model's weights and tokenizer lie, once they are downloaded."""
    from engine.checkpoint import Checkpoint

    try:
        ModelFiles.load(ServiceSettings.model_construct(model=model))
        checkpoint = Checkpoint.open(model)
    except (ModelError, StartupError) as error:
        raise BenchError(str(error)) from None
    if checkpoint.format:
        raise BenchError(f"{model} is in {checkpoint.format} already. --model must be in bf16.")
    return checkpoint.folder


class Setups:
    """Puts each one's memory and losses in the report's data, as far as the options ask."""

    def __init__(
        self, report: Report, options: FormatOptions, source: Path, scorer: Scorer | None
    ) -> None:
        self._data, self._options = report.data, options
        self._source, self._scorer = source, scorer
        self._cores, self._turns = machine.cores(), asyncio.Semaphore(AT_ONCE)

    async def examine(
        self, names: list[str], timed: list[str], stack: AsyncExitStack
    ) -> dict[str, servers.Server]:
        """Returns the servers of the `timed` set-ups, which run until `stack` ends."""
        cache = self._options.cache_dir or Path(stack.enter_context(tempfile.TemporaryDirectory()))
        running = {}

        async def examine(name: str) -> None:
            async with self._turns, AsyncExitStack() as brief:
                plain = name in (BF16, FP8_KV)
                folder = self._source if plain else await self._quantized(name, cache)
                if self._options.wants("memory") and name != FP8_KV:
                    await self._weigh(name, folder)
                if self._scorer or name in timed:
                    owner = stack if name in timed else brief
                    running[name] = await owner.enter_async_context(self._serve(name, folder))
                if self._scorer:
                    losses = await self._scorer.losses(running[name].client)
                    self._data.setdefault("losses", {})[name] = losses
                    stderr.print(f"{name}: a perplexity of {shown(losses)}")

        async with asyncio.TaskGroup() as group:
            # The servers that stay up come last, which keeps the peak of memory low.
            for name in sorted(names, key=lambda name: name in timed):
                group.create_task(examine(name))
        return {name: running[name] for name in timed}

    async def _quantized(self, format: str, cache: Path) -> Path:
        files = sorted(self._source.glob("*.safetensors"))
        version = repr([(str(file), file.stat().st_mtime_ns) for file in files])
        folder = cache / f"{format}-{hashlib.sha256(version.encode()).hexdigest()[:12]}"
        if not folder.exists():
            stderr.print(f"Quantizing into {format}")
            threads = {"OMP_NUM_THREADS": str(max(1, len(self._cores) // AT_ONCE))}
            with _draft_of(folder) as draft:
                argv = servers.python("benchmarks.quantize", self._source, format, draft)
                with servers.process("The quantizer", argv, self._cores, threads) as quantizer:
                    await quantizer.finish()
        return folder

    async def _weigh(self, name: str, folder: Path) -> None:
        with servers.worker(self._cores, WORKER, folder, "bfloat16", 16) as worker:
            sizes = await worker.ask(["memory"])
        self._data.setdefault("memory", {})[name] = sizes
        stderr.print(f"{name}: {sizes['resident'] / 1e6:,.0f} MB of resident weights")

    def _serve(self, name: str, folder: Path) -> AbstractAsyncContextManager[servers.Server]:
        options = self._options
        longest = max(options.longest, options.window + 1)
        streams = max(s.streams * (s.tokens + s.steps + 32) for s in options.shapes)
        return servers.kvrelay(
            folder,
            self._cores,
            name=name,
            prefill=0,
            threads=1,
            device="cpu",
            disaggregate="always",
            max_model_len=longest,
            kv_cache_tokens=longest + streams + 64,
            kv_cache_dtype="fp8" if name == FP8_KV else None,
        )


@contextmanager
def _draft_of(folder: Path) -> Iterator[Path]:
    """A run that is cut short must not leave half a model for the next one to take."""
    folder.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
        yield (draft := Path(scratch, folder.name))
        draft.rename(folder)
