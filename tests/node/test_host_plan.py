from types import SimpleNamespace

import pytest
import torch

from node.host_plan import _with_gpu_step_size
from node.settings import NodeSettings


@pytest.mark.parametrize(
    ("gib", "options", "tokens"),
    [
        (80, {}, 4096),
        (80, {"gpu_memory_share": 0.5}, 2048),
        (4, {}, 512),
        (80, {"max_num_batched_tokens": 100}, 100),
    ],
)
def test_a_gpus_largest_step_follows_its_memory_unless_it_is_set(monkeypatch, gib, options, tokens):
    card = SimpleNamespace(total_memory=gib * 2**30)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda gpu: card)
    settings = NodeSettings(model="m", cluster_secret="a-secret-of-some-length", **options)
    assert _with_gpu_step_size(settings, 0).max_num_batched_tokens == tokens
