"""Tests that run in Triton's interpreter and, with `-m gpu`, on a GPU."""

import pytest

on_each_device = pytest.mark.parametrize(
    "device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
)
