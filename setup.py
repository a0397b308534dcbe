"""The native libraries. They take pointers and sizes, so building them needs no torch."""

import platform
from glob import glob

from setuptools import Extension, setup

AVX2 = ["-mavx2", "-mfma"]
AVX512 = [*AVX2, "-mavx512f", "-mavx512bw", "-mavx512dq", "-mavx512vl"]
X86_SETS = {"avx2": AVX2, "avx512": AVX512, "avx512_bf16": [*AVX512, "-mavx512bf16"]}
KERNEL_SETS = {"portable": [], **(X86_SETS if platform.machine() in ("x86_64", "amd64") else {})}

KERNEL_FLAGS = [
    "-std=c++17",
    "-O3",
    "-g0",
    "-pthread",
    "-fvisibility=hidden",
    "-fno-strict-aliasing",
    "-fno-math-errno",
    "-fno-wrapv",
    # GCC 12 warns of this in its own AVX-512 header, hundreds of times.
    "-Wno-uninitialized",
    "-Wno-maybe-uninitialized",
    # Batch invariance: the compiler may not fuse a multiply and an add in only some of the loops.
    "-ffp-contract=off",
]

setup(
    ext_modules=[
        Extension(
            "kv_cache._checksum",
            ["kv_cache/_checksum.c"],
            extra_compile_args=["-O3"],
            optional=True,
        ),
        *(
            Extension(
                f"engine.kernels._{name}",
                ["engine/kernels/csrc/library.cpp"],
                depends=sorted(glob("engine/kernels/csrc/*.h")),
                extra_compile_args=KERNEL_FLAGS + flags,
                extra_link_args=["-pthread"],
                optional=True,
            )
            for name, flags in KERNEL_SETS.items()
        ),
    ],
    # The sets share one source file, and so one object file.
    options={"build_ext": {"parallel": 0}},
)
