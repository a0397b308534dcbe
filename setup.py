"""The native libraries. They take pointers and sizes, so building them needs no torch."""

import copy
import os
import platform
from glob import glob

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

AVX2 = ["-mavx2", "-mfma"]
AVX512 = [*AVX2, "-mavx512f", "-mavx512bw", "-mavx512dq", "-mavx512vl"]
BF16 = [*AVX512, "-mavx512bf16"]
X86_SETS = {"avx2": AVX2, "avx512": AVX512, "avx512_bf16": BF16, "amx": [*BF16, "-DAMX"]}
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


class BuildApart(build_ext):
    """Gives each library a folder of its own, so that they can be built at the same time.

    The kernel sets share one source file, and would overwrite each other's object file.
    """

    def initialize_options(self) -> None:
        super().initialize_options()
        self.parallel = os.cpu_count()  # An editable install would forget an option of setup().

    def build_extension(self, ext: Extension) -> None:
        own = copy.copy(self)
        own.build_temp = os.path.join(self.build_temp, ext.name)
        build_ext.build_extension(own, ext)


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
    cmdclass={"build_ext": BuildApart},
)
