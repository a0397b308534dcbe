"""Multi-token heads against an oracle, and the drafters that are refused."""

import json
import shutil

import pytest
import torch
from msgspec.structs import replace
from safetensors.torch import load_file, save_file

from engine.checkpoint import Checkpoint
from engine.draft_checkpoint import HeadCheckpoint, open_drafter
from engine.draft_plan import NOT_KEPT, DraftPlan, HeadRow
from engine.errors import StartupError
from engine.models.families import FAMILIES
from engine.plan import Draw, StepPlan
from engine.ranks import drafter
from engine.ranks.draft_head import DraftHead
from engine.speculation.config import SpeculativeConfig
from engine.topology import Topology
from tests.support.checkpoints import tiny_model
from tests.support.runners import Bench, errors, random_tokens

WITH_HEADS = {
    "deepseek_v3": {"num_hidden_layers": 2},
    "deepseek_v32": {},
    "glm_moe_dsa": {},
    "glm4_moe": {},
    "qwen3_next": {"num_hidden_layers": 2},
    "qwen3_5": {"num_hidden_layers": 2},
    "qwen3_5_moe": {"num_hidden_layers": 2},
}


class Oracle:
    """The head in plain torch, around transformers' models of the hidden states and its layer."""

    def __init__(self, folder, tmp_path):
        import transformers

        entries = json.loads((folder / "config.json").read_text())
        entries = entries.get("text_config", entries)
        stored = load_file(folder / "model.safetensors")
        self.tensors = tensors = {k.replace("language_model.", ""): v for k, v in stored.items()}
        self.is_qwen, self.eps = "mtp.fc.weight" in tensors, entries["rms_norm_eps"]
        layer = "mtp.layers.0." if self.is_qwen else "model.layers.2."
        own = {
            name.replace(layer, "model.layers.0."): tensor.clone()
            for name, tensor in tensors.items()
            if name.startswith(layer)
        }
        own["model.norm.weight"] = tensors[
            "mtp.norm.weight" if self.is_qwen else f"{layer}shared_head.norm.weight"
        ]
        own["model.embed_tokens.weight"] = tensors["model.embed_tokens.weight"]
        alone = {"num_hidden_layers": 1, "first_k_dense_replace": 0, "full_attention_interval": 1}
        alone["indexer_types"] = ["full"]

        def load(name, config, weights):
            (path := tmp_path / name).mkdir()
            (path / "config.json").write_text(json.dumps(config))
            save_file(weights, path / "model.safetensors")
            model, report = transformers.AutoModel.from_pretrained(
                path, dtype=torch.float32, output_loading_info=True
            )
            assert not report["missing_keys"]
            return model

        self.model, self.layer = load("model", entries, tensors), load("head", entries | alone, own)

    def weight(self, qwen, other):
        module = f"mtp.{qwen}" if self.is_qwen else f"model.layers.2.{other}"
        return self.tensors[f"{module}.weight"].float()

    def norm(self, x, *names):
        weight = self.weight(*names) + self.is_qwen
        return torch.nn.functional.rms_norm(x, weight.shape, weight, self.eps)

    @torch.no_grad()
    def logits(self, known, drafts):
        """Those from which each draft is drawn."""
        hidden = self.model(input_ids=torch.tensor([known[:-1]])).last_hidden_state[0]
        tokens, rows = known[1:], []
        for draft in drafts:
            embedded = self.tensors["model.embed_tokens.weight"][tokens].float()
            embedded = self.norm(embedded, "pre_fc_norm_embedding", "enorm")
            both = torch.cat([embedded, self.norm(hidden, "pre_fc_norm_hidden", "hnorm")], 1)
            joined = both @ self.weight("fc", "eh_proj").T
            result = self.layer(inputs_embeds=joined[None]).last_hidden_state[0, -1:]
            rows.append(result @ self.tensors["lm_head.weight"].float().T)
            hidden, tokens = torch.cat([hidden, result]), [*tokens, draft]
        return torch.cat(rows)


def test_every_family_that_has_a_head_is_tested():
    types = {Checkpoint.open(str(tiny_model(name))).config.family for name in WITH_HEADS}
    assert types == {name for name, family in FAMILIES.items() if family.head}


@pytest.mark.parametrize("family", WITH_HEADS)
def test_a_head_agrees_with_the_oracle(family, tmp_path, monkeypatch):
    folder, seen = tiny_model(family, head=True, **WITH_HEADS[family]), []
    draw = drafter.draw_drafts_with_chances

    def recording(logits, *rest):
        seen.append(logits.clone())
        return draw(logits, *rest)

    monkeypatch.setattr(drafter, "draw_drafts_with_chances", recording)
    bench, tokens = Bench(folder), random_tokens(24)
    checkpoint = HeadCheckpoint(Checkpoint.open(str(folder)))
    head = DraftHead(checkpoint, bench.runner, bench.runner._kernels)
    head.attach(4)
    # Some kernel sets hold bf16 in twelve bits.
    assert (
        0.75 <= head.weight_bytes / checkpoint.rank_bytes(bench.layout, Topology((0, 2)))[0] < 1.1
    )

    def run(row, *own):
        return head.run(StepPlan([row], drafter=DraftPlan(head_rows=[HeadRow(*own)])), None)[1]

    # Two chunks of a prompt, a step without drafts, and one with three.
    run(bench.row(0, tokens[:13], logits=0), NOT_KEPT, NOT_KEPT, tokens[13], [])
    run(bench.row(0, tokens[13:22], 13, logits=1), NOT_KEPT, NOT_KEPT, None, [5])
    run(bench.row(0, tokens[22:23], 22), 5, 5, None, [2])
    row = replace(bench.row(0, [tokens[23], 0, 0, 0], 23), drafts=3, draw=Draw(0, 0, 0, 0, 0, 1, 0))
    drafts = run(row, 2, 2, None, []).tokens.tolist()
    assert errors(torch.cat(seen), Oracle(folder, tmp_path).logits(tokens, drafts)).max() < 0.08


def refusal(served, **config):
    with pytest.raises(StartupError, match=r"^--speculative-config: ") as refused:
        open_drafter(SpeculativeConfig(**config), Checkpoint.open(str(served)))
    return str(refused.value)


def test_a_checkpoint_without_a_head_is_refused():
    assert "minimax_m2 models have no multi-token" in refusal(
        tiny_model("minimax_m2"), method="mtp"
    )
    assert "lacks the tensor model.layers.2.hnorm" in refusal(tiny_model("glm4_moe"), method="mtp")
    served, other = tiny_model("qwen3_5", head=True), str(tiny_model())
    assert "comes from the served checkpoint" in refusal(served, method="mtp", model=other)


def test_a_draft_model_that_cannot_draft_is_refused(tmp_path):
    served = tiny_model()
    assert "recurrent layers" in refusal(served, model=str(tiny_model("qwen3_5")))
    assert "sliding window" in refusal(tiny_model("mistral", sliding_window=8), model=str(served))
    assert "token 500 is None in it" in refusal(served, model=str(tiny_model(vocab_size=500)))
    assert "has no config.json" in refusal(served, model=str(tmp_path))


def test_only_the_padding_of_a_vocabulary_may_differ(tmp_path):
    padded = shutil.copytree(tiny_model(vocab_size=576), tmp_path / "padded")
    shutil.copy(tiny_model() / "tokenizer.json", padded)
    config = SpeculativeConfig(model=str(padded))
    assert open_drafter(config, Checkpoint.open(str(tiny_model()))).checkpoint.vocab_size == 576
