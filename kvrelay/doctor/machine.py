"""The checks of a machine. Each calls the code that a node runs as it starts."""

from collections.abc import Iterator
from functools import partial

from kvrelay.doctor import host, memory, model, nixl, tiers
from kvrelay.doctor.findings import Finding
from kvrelay.doctor.isolation import Check
from kvrelay.launcher import Launch
from node.cgroups import usable_cores
from node.devices import gpu_count, usable_gpus


def machine_checks(launch: Launch) -> list[Check]:
    return [
        Check(
            "options",
            partial(_options, launch),
            "`kvrelay serve` refuses these options for the same reason: change them.",
        ),
        Check(
            "gpu",
            partial(_gpus, launch),
            "See that `nvidia-smi` works and that kvrelay[cuda] is installed, or set --device cpu.",
        ),
        Check(
            "kernels",
            partial(_kernels, launch),
            "Leave --kernels at auto. If a set was not built, reinstall with a C++17 compiler.",
        ),
        Check(
            "model",
            partial(model.check, launch),
            "Check MODEL and the options named. docs/models.md lists what is served.",
        ),
        Check(
            "memory",
            partial(memory.check, launch),
            "If memory is short, lower --max-model-len or --kv-cache-tokens, start fewer nodes, "
            "or serve a smaller model.",
        ),
        Check(
            "nixl",
            partial(nixl.check, launch),
            "Check --nixl-devices against `ip link`, then --nixl-ports, --require-rdma and every "
            "UCX_* variable.",
        ),
        Check(
            "rdma",
            partial(host.rdma, launch),
            "Check the RDMA driver with `ibv_devinfo`, or leave out --require-rdma to use TCP.",
        ),
        Check("locked-memory", host.locked_memory, "Look at `ulimit -l`."),
        Check("shared-memory", partial(host.shared_memory, launch), "Mount a tmpfs on /dev/shm."),
        Check("open-files", partial(host.open_files, launch), "Look at `ulimit -n`."),
        *(
            Check(f"{name}-tier", partial(tiers.check, name, launch.node), tiers.ADVICE[name])
            for name in launch.node.tier_names
        ),
    ]


def _options(launch: Launch) -> Iterator[Finding]:
    launch.check_options()
    shape = f"{launch.cluster.prefill} prefill and {launch.cluster.decode} decode node(s)"
    yield Finding("ok", "options", f"checking for {shape}, on {usable_cores()} core(s)")


def _gpus(launch: Launch) -> Iterator[Finding]:
    gpus = usable_gpus(launch.node, max(launch.ranks))
    if not gpus:
        found = f"{count} found" if (count := gpu_count()) else "none found"
        yield Finding("ok", "gpu", f"{found}; nodes compute on the CPU", data={"gpus": []})
        return
    import torch

    from engine.kernels.cuda import use_device

    for gpu in gpus:
        device = use_device(f"cuda:{gpu}")
        free, total = torch.cuda.mem_get_info(device)
        name = torch.cuda.get_device_name(device)
        detail = f"{gpu}: {name}, {free / 2**30:.1f} of {total / 2**30:.1f} GiB free"
        yield Finding("ok", "gpu", detail, data={"gpu": gpu, "free": free, "total": total})


def _kernels(launch: Launch) -> Iterator[Finding]:
    from engine.kernels.select import available_kernels, select_kernels

    gpus = host.gpus_in_use(launch)
    device = f"cuda:{gpus[0]}" if gpus else "cpu"
    name = select_kernels(launch.node.kernels, launch.cluster.threads or 1, device).name
    usable = available_kernels()
    detail = f"{name}; this processor runs {', '.join(usable)}"
    yield Finding("ok", "kernels", detail, data={"kernels": name, "available": usable})
