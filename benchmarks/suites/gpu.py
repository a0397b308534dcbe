import shutil
from contextlib import AbstractContextManager
from importlib.util import find_spec
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Annotated

from typer import Option

from benchmarks import machine, servers
from benchmarks.command import Rounds
from benchmarks.errors import BenchError
from benchmarks.gpu.shapes import LLAMA_3_8B, QWEN3_MOE, TINY_LLAMA
from benchmarks.options import parse_names
from benchmarks.report.results import Report, stderr
from benchmarks.suites.gpu_case import HALF, WHOLE, BareRunner, Case, Sizes

MODELS = {"dense": LLAMA_3_8B, "moe": QWEN3_MOE}
FORMATS = ("bf16", "fp8")
PARTS = ("limits", "invariance", "cluster", "goodput")

FULL = Sizes(4096, 256, 64, 256, 8192, 2048, 128, {"ttft": 2000, "itl": 50}, range(1000, 10000))
DRY = Sizes(40, 2, 3, 500, 64, 40, 3, {"ttft": 2000, "itl": 1000}, range(3, 512))
_TINY = {"vocab_size": 512, "num_hidden_layers": 1, "head_dim": 16, "num_experts": 8}
_TINY |= {"num_experts_per_tok": 2, "moe_intermediate_size": 128}


async def run(
    report: Report,
    models: Annotated[str, Option(help="The shapes to run.")] = ",".join(MODELS),
    formats: Annotated[str, Option(help="The weight formats to run.")] = ",".join(FORMATS),
    parts: Annotated[str, Option(help="What to measure.")] = ",".join(PARTS),
    vllm: Annotated[Path | None, Option(help="The `vllm` program. Default: the PATH's.")] = None,
    rounds: Rounds = 3,
    tuning_seconds: Annotated[int, Option(min=0, help="Each node's --gpu-tuning-seconds.")] = 240,
    dry_run: Annotated[bool, Option("--dry-run", help="At a tiny size, on the CPU.")] = False,
) -> None:
    """Real servers on one 80 GB GPU, through HTTP, on random weights of real models' shapes."""
    names, wanted = parse_names("--models", models, [*MODELS]), parse_names("--parts", parts, PARTS)
    kinds = parse_names("--formats", formats, FORMATS)
    if not (vllm or dry_run) and (installed := shutil.which("vllm")):
        vllm = Path(installed)
    if vllm is None:
        report.warn("vLLM is not measured, since no `vllm` program was given or found.")
    if dry_run:
        report.warn("This is a dry run, whose figures mean nothing.")
    options: dict[str, object] = {"gpu_tuning_seconds": tuning_seconds}
    if find_spec("nixl") is None:
        options["nixl_devices"] = "none"
        report.warn("NIXL is not installed, so hand-offs take the slower, encrypted link.")
    device, sizes, failures = "cpu" if dry_run else "cuda", DRY if dry_run else FULL, []
    for name in names:
        config = MODELS[name]
        if dry_run:
            config = TINY_LLAMA | _TINY | {"model_type": config["model_type"]}
        with TemporaryDirectory(prefix="kvrelay-gpu-") as folder:
            for kind in kinds:
                model = Path(folder, kind)
                case = Case(report, f"{name} {kind}", model, device, sizes, rounds, options)
                with _worker(device) as writer:
                    report.machine["gpu"] = await writer.ask(["card"])
                    stderr.print(f"Writing {case.name}")
                    await writer.ask(["write", folder, kind, config])
                try:
                    await _measure(case, wanted, vllm)
                except BenchError as error:  # The other cases are still worth the card's time.
                    failures.append(f"{case.name}: {error}")
                    stderr.print(failures[-1])
    if failures:
        raise BenchError("\n".join(failures))


async def _measure(case: Case, parts: list[str], vllm: Path | None) -> None:
    if "limits" in parts or "invariance" in parts:
        async with case.node() as node:
            if "limits" in parts:
                with _worker(case.device) as worker:
                    await worker.ask(["load", str(case.model), case.sizes[:5]])
                    await case.against_limits(node, BareRunner(worker))
                if vllm:
                    async with case.vllm(vllm, HALF) as peer:
                        await case.against_vllm(node, peer)
            if "invariance" in parts:
                async with case.node("--batch-invariant") as invariant:
                    await case.against_invariant(node, invariant)
    if "cluster" in parts or "goodput" in parts:
        async with case.cluster() as cluster:
            await case.hand_off(cluster)
            await case.under_load("kvrelay, 1 + 1", cluster, "goodput" in parts)
        if vllm:
            async with case.vllm(vllm, WHOLE) as peer:
                await case.under_load("vLLM", peer, "goodput" in parts)


def _worker(device: str) -> AbstractContextManager[servers.Process]:
    return servers.worker(machine.cores(), "benchmarks.workers.gpu_runner", device)
