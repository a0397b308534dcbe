import pytest
import torch

from engine.kernels.cuda import use_device


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request, monkeypatch):
    """Runs a test twice: in Triton's interpreter, and on a GPU if there is one."""
    torch.manual_seed(0)
    if request.param == "cpu":
        # Not at the top: pytest may read this file before TRITON_INTERPRET is set.
        from tests.support.devices import forbid_stray_accesses

        forbid_stray_accesses(monkeypatch)
    return use_device(request.param)
