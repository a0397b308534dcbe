import os

import pytest


def pytest_configure(config):
    # A developer's own settings must not steer the services under test.
    for name in [name for name in os.environ if name.startswith("KVRELAY_")]:
        del os.environ[name]
    os.environ["KVRELAY_DEVICE"] = "cpu"  # also where there is a GPU, unless a test asks for it
    # Triton reads this as it is imported, which torch and transformers may do at any time.
    # So a process tests either the interpreter or, with `-m gpu`, the GPU.
    if config.option.markexpr != "gpu":
        os.environ["TRITON_INTERPRET"] = "1"


def pytest_make_parametrize_id(val, argname):
    # Workers must collect the same ids, and bytes can hide a time stamp, as gzip's do.
    return argname if isinstance(val, bytes) else None


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu"):
        import torch

        if item.config.option.markexpr != "gpu" or not torch.cuda.is_available():
            pytest.skip("needs an NVIDIA GPU, and -m gpu")


@pytest.fixture(scope="session", autouse=True)
def _own_runtime_folder(tmp_path_factory):
    """Keeps the tests' secrets and memory claims apart from those of a cluster in use."""
    os.environ["KVRELAY_RUNTIME_DIR"] = str(tmp_path_factory.mktemp("runtime"))
