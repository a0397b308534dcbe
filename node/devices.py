"""Decides on which GPUs a node computes, if any. It loads no torch, so the launcher can ask too."""

import ctypes
import logging
import os
import re
import runpy
import shutil
import sysconfig
from importlib.util import find_spec
from pathlib import Path

from engine.errors import StartupError
from engine.settings import EngineSettings

logger = logging.getLogger(__name__)

UNPROVEN = (
    "A node on several GPUs has never been run: its ranks are tested only on CPUs, without NCCL. "
    "Run scripts/gpu-check before relying on it."
)


def usable_gpus(settings: EngineSettings, ranks: int) -> list[int]:
    """The GPUs to choose from, enough for a node of `ranks`. An empty list means the CPU."""
    named = [int(word) for word in settings.gpus.split(",")] if settings.gpus else []
    if settings.device == "cpu":
        if named:
            raise StartupError("--gpus has no meaning with --device cpu.")
        return _on_the_cpu(settings)
    count = gpu_count()
    if objection := _objection(settings, count):
        if settings.device == "cuda" or named:
            raise StartupError(f"{'--gpus' if named else '--device cuda'} is set, but {objection}.")
        if count:
            logger.warning("Computing on the CPU although there is a GPU: %s.", objection)
        return _on_the_cpu(settings)
    if len(set(named)) < len(named) or any(gpu >= count for gpu in named):
        raise StartupError(f"--gpus takes different numbers from 0 to {count - 1}.")
    gpus = named or list(range(count))
    if len(gpus) < ranks:
        raise StartupError(
            f"Each of a node's {ranks} ranks needs a GPU of its own, and there are {len(gpus)}. "
            "Lower its parallel sizes, spread it over more hosts (--nnodes), or set --device cpu."
        )
    _refuse_expandable_segments()
    return gpus


def gpu_count() -> int:
    """Asks the driver, which follows CUDA_VISIBLE_DEVICES and opens no CUDA context for this."""
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return 0
    count = ctypes.c_int()
    failed = driver.cuInit(0) or driver.cuDeviceGetCount(ctypes.byref(count))
    if failed not in (0, 100):  # CUDA_ERROR_NO_DEVICE
        logger.warning("NVIDIA's driver is installed but does not start (CUDA error %d).", failed)
    return 0 if failed else count.value


def torch_has_cuda() -> bool:
    spec = find_spec("torch")
    assert spec is not None and spec.origin is not None
    return bool(runpy.run_path(str(Path(spec.origin).with_name("version.py")))["cuda"])


def has_python_headers() -> bool:
    return Path(sysconfig.get_path("include", "posix_prefix"), "Python.h").exists()


def _objection(settings: EngineSettings, count: int) -> str | None:
    if settings.kernels not in ("auto", "triton"):
        return f"--kernels {settings.kernels} runs only on the CPU"
    if not count:
        return "NVIDIA's driver is missing or shows no GPU"
    if not torch_has_cuda():
        return "the installed torch was built without CUDA (install a CUDA build of it)"
    if find_spec("triton") is None:
        return "Triton is not installed (pip install 'kvrelay[cuda]')"
    if not any(map(shutil.which, [os.environ.get("CC") or "gcc", "clang"])):
        return "Triton needs a C compiler (install gcc, or use the image's cuda target)"
    if not has_python_headers():
        return "Triton needs Python's C headers (install python3-dev)"
    return None


def _refuse_expandable_segments() -> None:
    """NIXL registers the cache's pages once, and this mode of torch's allocator can remap them."""
    for name in ("PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF"):
        # torch ignores blanks, and takes an option's last value.
        options = "".join(os.environ.get(name, "").split())
        if re.findall(r"(?:^|,)expandable_segments:(\w+)", options)[-1:] == ["True"]:
            raise StartupError(
                f"{name} sets expandable_segments:True, under which GPU memory cannot be "
                "registered safely with NIXL, and hand-offs can fail. Take that option out."
            )


def _on_the_cpu(settings: EngineSettings) -> list[int]:
    if settings.kernels == "triton":
        if settings.device != "cpu":
            raise StartupError(
                "--kernels triton found no GPU to use. Add --device cuda to see why, or "
                "--device cpu to run it in Triton's interpreter, which is slow."
            )
        if find_spec("triton") is None:
            raise StartupError("--kernels triton is set, but Triton is not installed.")
    return []
