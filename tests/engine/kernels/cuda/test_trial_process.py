"""The process that runs the tuner's trials, and the orders that it is sent."""

import signal

import pytest
import torch

from engine.kernels.cuda import launch, trial_process
from engine.kernels.cuda.ops import TritonKernels
from engine.kernels.cuda.trial_process import Ended, TrialProcess, decode_order, encode_order
from engine.kernels.cuda.trials import contests
from tests.support.devices import TINY, Rig
from tests.support.parts import SCHEMES, random_part

CPU = torch.device("cpu")


@pytest.mark.parametrize("fate", ["crashed", "did not answer"])
def test_it_times_a_choice_and_its_crash_or_hang_is_only_an_error(device, fate):
    kernels = TritonKernels(device)
    kernels.linear(torch.randn(3, 64).to(device), kernels.pack(torch.randn(16, 64)))
    (contest,), helper = contests(kernels), TrialProcess(kernels)
    assert all(helper.run(contest, choice) > 0 for choice in contest.choices[:2])
    if fate == "crashed":
        helper.process.kill()
    else:
        helper.process.send_signal(signal.SIGSTOP)
        helper._channel.settimeout(0.1)
    with pytest.raises(Ended, match=fate):
        helper.run(contest, contest.choices[1])
    assert helper.process.returncode == -signal.SIGKILL


def assert_orders_arrive(kernels):
    for sent in contests(kernels):
        order = encode_order(sent.shape, kernels.tuning.seen[sent.shape], sent.choices[-1])
        helper = TritonKernels(CPU)
        contest, choice = decode_order(order, helper)
        assert (contest.choices, choice) == (sent.choices, sent.choices[-1])
        helper.tuning.seen.clear()
        contest.trial(torch.Generator()).run(helper)
        assert list(helper.tuning.seen) == [sent.shape]


@pytest.mark.parametrize("family", TINY)
def test_every_family_s_shapes_arrive_as_they_are(family, monkeypatch):
    monkeypatch.setattr(launch, "interpret", lambda *_, **__: None)  # only the shapes matter
    runner = Rig(TINY[family], CPU).runner
    runner.rehearse(9, 8)
    assert_orders_arrive(runner.kernels)


@pytest.mark.parametrize("scheme", SCHEMES)
def test_a_large_matrix_arrives_with_some_of_its_own_codes_and_scales(scheme, monkeypatch):
    monkeypatch.setattr(trial_process, "_SAMPLE", 7)
    monkeypatch.setattr(launch, "interpret", lambda *_, **__: None)
    kernels, helper = TritonKernels(CPU), TritonKernels(CPU)
    matrix = kernels.pack_stack([[random_part(SCHEMES[scheme], 128, 256)]], 1)
    kernels.linear(torch.randn(1, 256), matrix)
    assert_orders_arrive(kernels)
    ((shape, call),) = kernels.tuning.seen.items()
    decode_order(encode_order(shape, call, call.default), helper)
    copy, _ = helper.tuning.seen[shape].constants
    for ours, theirs in (matrix.data, copy.data), (matrix.scales, copy.scales):
        assert (theirs.shape, theirs.dtype) == (ours.shape, ours.dtype)
        assert torch.isin(theirs.float(), ours.float()).all()
