import gc
import os
import tempfile
import threading
from importlib.util import find_spec

import pytest

from tests.support import quick_starts, selection
from tests.support.stacks import all_stacks, collect_stacks_in, note_stacks_if_timed_out
from tests.support.warm.starts import WarmParent

TERMINAL = pytest.StashKey[int]()
HANG_TIMER = pytest.StashKey[threading.Timer]()


def pytest_addoption(parser):
    parser.addoption("--quick", action="store_true", help="leave out the tests that take long")
    parser.addoption(
        "--cold-starts", action="store_true", help="let each process do its own imports"
    )
    parser.addoption(
        "--pin-seeds", action="store_true", help="save the seed that catches each planted fault"
    )


def pytest_configure(config):
    selection.quick = config.option.quick
    # A developer's own settings must not steer the services under test.
    for name in [name for name in os.environ if name.startswith("KVRELAY_")]:
        del os.environ[name]
    os.environ["KVRELAY_DEVICE"] = "cpu"  # also where there is a GPU, unless a test asks for it
    # Triton reads this as it is imported, which torch and transformers may do at any time.
    # So a process tests either the interpreter or, with `-m gpu`, the GPU.
    if config.option.markexpr != "gpu":
        os.environ["TRITON_INTERPRET"] = "1"
        os.environ.update(quick_starts.VARIABLES)
    else:
        os.environ["KVRELAY_GPU_TUNING_SECONDS"] = "0"  # the tuner's own tests ask for it
        if find_spec("nixl") is None:  # It is too large for scripts/gpu-check to bring along.
            os.environ["KVRELAY_NIXL_DEVICES"] = "none"
    # Without cached bytecode, each of hundreds of processes would compile the product again.
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)

    stacks = tempfile.NamedTemporaryFile(prefix="kvrelay-stacks-")  # noqa: SIM115
    config.add_cleanup(stacks.close)
    collect_stacks_in(stacks.name)
    config.stash[TERMINAL] = os.dup(2)

    # A process that has looked for a GPU cannot be forked.
    if config.option.markexpr != "gpu" and not config.option.cold_starts:
        warm = WarmParent()
        warm.install()
        config.add_cleanup(warm.close)
        if hasattr(config, "workerinput") and not selection.quick:
            warm.start()  # An xdist worker will need it, and has tests to collect meanwhile.


def pytest_ignore_collect(collection_path, config):
    slow = (config.rootpath / path for path in selection.SLOW)
    return (selection.quick and collection_path in slow) or None  # None leaves it to pytest


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(items):
    items.sort(key=selection.place_in_queue)


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """Keeps the garbage collector from walking torch's modules and all the tests, now or later."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()


@pytest.hookimpl(optionalhook=True)
def pytest_timeout_set_timer(item, settings):
    """Shows all stacks shortly before the time-out.

    A thread writes them past pytest's capture, because a test that is stuck in native code
    neither runs a signal handler nor gets a report.
    """

    def show():
        with open(item.config.stash[TERMINAL], "w", closefd=False) as terminal:
            print(f"\n{item.nodeid} hangs\n{all_stacks()}", file=terminal)

    timer = item.stash[HANG_TIMER] = threading.Timer(0.9 * settings.timeout, show)
    timer.daemon = True
    timer.start()


@pytest.hookimpl(optionalhook=True)
def pytest_timeout_cancel_timer(item):
    if HANG_TIMER in getattr(item, "stash", ()):
        item.stash[HANG_TIMER].cancel()


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_makereport(call):
    if call.excinfo:  # The fixtures' processes still run at this point.
        note_stacks_if_timed_out(call.excinfo.value)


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


@pytest.fixture(scope="module", autouse=True)
def _no_ucx_settings_left_behind():
    """A node in the test's own process sets these, and a later file's programs would inherit them.

    UCX aborts such a program, because UCX_LOG_FILE names a pipe that only this process has.
    """
    before = dict(os.environ)
    yield
    # The product sets these once for each process, and later nodes in this one need them too.
    kept = {"UCX_LOG_LEVEL", "UCX_PROTO_INFO"}
    for name in {name for name in os.environ if name.startswith("UCX_")} - kept:
        if name in before:
            os.environ[name] = before[name]
        else:
            del os.environ[name]
