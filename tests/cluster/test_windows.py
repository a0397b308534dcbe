"""Models with sliding windows, between real nodes."""

import pytest

from tests.support.answers import prompt_of
from tests.support.checkpoints import tiny_model
from tests.support.pairs import nodes


@pytest.mark.parametrize("family", ["mistral", "gemma3"])
def test_only_the_window_is_sent_and_hits_and_hand_offs_change_no_bit(family):
    # Mistral's whole context fits in a cache that is much shorter than it.
    options = {"max_num_batched_tokens": 64, "max_model_len": 1024}
    options["kv_cache_tokens"] = 256 if family == "mistral" else 2048
    with nodes(tiny_model(family), p=options, d=options) as fleet:
        layout = fleet.infos["d"].layout
        windows = [group["window"] for group in layout["groups"]]
        layers = max(len(group["layers"]) for group in layout["groups"])
        block = layout["kv_heads"] * layers * 2 * layout["block_size"] * layout["width"] * 2

        def received():
            return fleet.nodes["d"].metrics()("kvrelay_transfer_bytes_total") / block

        for length, transfer in ((41, "push"), (161, "pull"), (161, "push"), (801, "push")):
            prompt, before = prompt_of(length), received()
            expected, _ = fleet.ask("p", prompt, max_tokens=50)
            tokens, account = fleet.ask("d", prompt, "p", transfer, f"{length}{transfer}", 50)
            assert (tokens, account.prompt_tokens.computed) == (expected, 1)
            whole = -(-(length - 1) // 16)
            assert received() - before == sum(3 if window else whole for window in windows)

        turn = [*prompt, *(token for token, _ in tokens), *prompt_of(30)]
        tokens, account = fleet.ask("d", turn, "p", salt="801push")
        assert (account.prompt_tokens.local, account.prompt_tokens.computed) == (848, 1)
        assert tokens == fleet.ask("p", turn)[0]
        fleet.wait_idle()
