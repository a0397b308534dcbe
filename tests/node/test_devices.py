"""Choosing a device, dealing GPUs out and sizing their memory, with the driver's answers given."""

import socket

import pytest
from pydantic import SecretStr

from engine.errors import StartupError
from engine.sizing import GpuMemory, plan_gpu_memory
from kvrelay.launcher import Launch
from kvrelay.settings import ClusterSettings, ProcessSettings
from node import devices
from node.settings import NodeSettings
from proxy.settings import ProxySettings
from tests.support.scheduling import layout_of

GIB = 2**30
LLAMA_8B = layout_of([None] * 32, block_size=16, kv_heads=8, width=128)  # 2 MiB a block


def settings(**options):
    return NodeSettings(model="m", **{"device": "auto"} | options)


@pytest.fixture
def machine(monkeypatch):
    def equip(gpus, cuda_torch=True, triton=True, compiler=True, headers=True):
        monkeypatch.setattr(devices, "gpu_count", lambda: gpus)
        monkeypatch.setattr(devices, "torch_has_cuda", lambda: cuda_torch)
        monkeypatch.setattr(devices, "find_spec", lambda name: triton or None)
        monkeypatch.setattr(devices.shutil, "which", lambda name: compiler or None)
        monkeypatch.setattr(devices, "has_python_headers", lambda: headers)

    return equip


@pytest.mark.parametrize(
    ("has", "options", "cause"),
    [
        ((0,), {}, "shows no GPU"),
        ((1, False), {}, "built without CUDA"),
        ((1, True, False), {}, "Triton is not installed"),
        ((1, True, True, False), {}, "needs a C compiler"),
        ((1, True, True, True, False), {}, "needs Python's C headers"),
        ((1,), {"kernels": "avx2"}, "--kernels avx2 runs only on the CPU"),
    ],
)
def test_cuda_is_refused_with_the_cause_and_auto_says_why_it_leaves_a_gpu_unused(
    machine, caplog, has, options, cause
):
    machine(*has)
    with pytest.raises(StartupError, match=f"--device cuda is set, but .*{cause}"):
        devices.usable_gpus(settings(device="cuda", **options), 1)
    assert devices.usable_gpus(settings(**options), 1) == []
    assert (cause in caplog.text) == bool(has[0])


@pytest.mark.parametrize(
    ("gpus", "options", "message"),
    [
        (1, {}, "2 ranks needs a GPU of its own"),
        (2, {"gpus": "1,1"}, "different numbers from 0 to 1"),
        (2, {"gpus": "0,2"}, "different numbers from 0 to 1"),
        (2, {"gpus": "0,1", "device": "cpu"}, "no meaning"),
        (0, {"gpus": "0,1"}, "--gpus is set, but"),
        (0, {"kernels": "triton"}, "--device cpu to run it in Triton's interpreter"),
    ],
)
def test_options_that_cannot_be_met_are_refused(machine, gpus, options, message):
    machine(gpus)
    with pytest.raises(StartupError, match=message):
        devices.usable_gpus(settings(**options), 2)


@pytest.mark.parametrize("name", ["PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF"])
def test_memory_that_torch_may_remap_is_refused_on_a_gpu(machine, monkeypatch, name):
    machine(1)
    for value in ("expandable_segments:True", "max_split_size_mb:64, expandable_segments : True"):
        monkeypatch.setenv(name, value)
        with pytest.raises(StartupError, match=f"{name} sets expandable_segments:True"):
            devices.usable_gpus(settings(), 1)
        assert devices.usable_gpus(settings(device="cpu"), 1) == []
    for value in ("max_split_size_mb:64", "expandable_segments:True,expandable_segments:False"):
        monkeypatch.setenv(name, value)
        assert devices.usable_gpus(settings(), 1) == [0]


def test_the_build_of_torch_is_read_without_importing_it():
    import torch

    assert devices.torch_has_cuda() == (torch.version.cuda is not None)


@pytest.mark.parametrize(
    ("gpus", "options", "wanted"),
    [
        (1, {}, [("0", 0.3)] * 3),
        (2, {}, [("0", 0.45), ("1", 0.9), ("0", 0.45)]),
        (8, {"gpus": "7,5,3"}, [("7", 0.9), ("5", 0.9), ("3", 0.9)]),
        (6, {"tensor_parallel_size": 2}, [("0,1", 0.9), ("2,3", 0.9), ("4,5", 0.9)]),
        (5, {"tensor_parallel_size": 2}, [("0,1", 0.45), ("2,3", 0.9), ("4,0", 0.45)]),
    ],
)
def test_serve_shares_a_gpu_only_when_there_are_too_few(machine, caplog, gpus, options, wanted):
    machine(gpus)
    shape, proxy = ClusterSettings(prefill=1, decode=2), ProxySettings(model="m")
    with socket.create_server(("127.0.0.1", 0)) as listener:
        launch = Launch(shape, proxy, settings(**options), ProcessSettings())
        _, nodes = launch.children(listener, SecretStr("secret"))
    found = [
        (n.environment["KVRELAY_GPUS"], float(n.environment["KVRELAY_GPU_MEMORY_SHARE"]))
        for n in nodes
    ]
    assert found == [(own, pytest.approx(share)) for own, share in wanted]
    assert ("too few GPUs" in caplog.text) == any(share < 0.9 for _, share in wanted)


@pytest.mark.parametrize(("free", "share", "room"), [(60, 0.9, 50), (60, 0.45, 14), (22, 0.9, 20)])
def test_kv_fills_what_is_left_of_the_share_or_of_the_free_memory(free, share, room):
    gpu = GpuMemory(total=80 * GIB, free=free * GIB, held=20 * GIB, steps=2 * GIB)
    plan = plan_gpu_memory(settings(gpu_memory_share=share), LLAMA_8B, 8192, gpu)
    assert 0 <= room * 512 - plan.kv_blocks - plan.inbox_blocks < 4


def test_a_gpu_that_is_too_full_says_what_would_fit():
    gpu = GpuMemory(total=24 * GIB, free=4 * GIB, held=17 * GIB, steps=2 * GIB)
    with pytest.raises(StartupError, match=r"21.0 GiB of the GPU are free.*--max-model-len 16256"):
        plan_gpu_memory(settings(), LLAMA_8B, 131072, gpu)
    assert plan_gpu_memory(settings(), LLAMA_8B, 16256, gpu).kv_blocks == 1016
