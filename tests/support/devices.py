"""Tests that run on a GPU where there is one, and otherwise in Triton's interpreter."""

import os

import pytest

_interpreted = pytest.mark.skipif(
    os.environ.get("TRITON_INTERPRET") != "1", reason="this process runs Triton on its GPU"
)
on_each_device = pytest.mark.parametrize(
    "device", [pytest.param("cpu", marks=_interpreted), pytest.param("cuda", marks=pytest.mark.gpu)]
)
