"""The native libraries. They take pointers and sizes, so building them needs no torch."""

from setuptools import Extension, setup

setup(
    ext_modules=[
        Extension(
            "kv_cache._checksum",
            ["kv_cache/_checksum.c"],
            extra_compile_args=["-O3"],
            optional=True,
        ),
    ]
)
