import pytest
import torch

from engine.kernels.library import Library
from engine.kernels.native import NativeKernels
from engine.kernels.select import available_kernels


@pytest.fixture(params=available_kernels()[:-1])
def name(request):
    """Each native set that this machine runs."""
    torch.manual_seed(0)
    return request.param


@pytest.fixture
def kernels(name):
    return NativeKernels(Library(name, 1))


@pytest.fixture
def threaded(name):
    return NativeKernels(Library(name, 3))
