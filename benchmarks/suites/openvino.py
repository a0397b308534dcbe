"""OpenVINO GenAI as a peer of `kvrelay bench speed`. It has no server, so a worker runs it."""

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

from typer import Option

from benchmarks import servers
from benchmarks.errors import BenchError
from benchmarks.options import parse_numbers
from benchmarks.report.results import Report
from benchmarks.suites.shapes import Engines, InWorker

FAMILY = "OpenVINO GenAI"
WORKER = Path(__file__).parents[1] / "workers" / "openvino_peer.py"


@dataclass(frozen=True)
class OpenVino:
    openvino_python: Annotated[
        Path | None, Option(help="A Python that has the openvino-genai package.")
    ] = None
    openvino_model: Annotated[Path | None, Option(help="The model for it, in 16 bits.")] = None
    openvino_chunks: Annotated[str, Option(help="Its step sizes to try; the best counts.")] = (
        "256,2048"
    )

    async def engines(
        self, report: Report, stack: ExitStack, cores: Sequence[int], cache_tokens: int
    ) -> Engines:
        if bool(self.openvino_python) != bool(self.openvino_model):
            raise BenchError("--openvino-python and --openvino-model go together.")
        if not self.openvino_python:
            return {}
        chunks = parse_numbers("--openvino-chunks", self.openvino_chunks)
        argv = [self.openvino_python, "-P", WORKER, self.openvino_model, len(cores), cache_tokens]
        no_telemetry = {"CI": "true"}
        worker = stack.enter_context(servers.process(FAMILY, argv, cores, no_telemetry, piped=True))
        report.versions[FAMILY] = await worker.ask("version")
        return {(FAMILY, f"chunks of {chunk}"): InWorker(worker, chunk) for chunk in chunks}
