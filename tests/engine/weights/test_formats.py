"""Each format gives every rank exactly the weights that its library means, still packed."""

import json
import logging
import shutil
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from pathlib import Path
from typing import NamedTuple

import pytest
import torch
from safetensors.torch import load_file, save_file

from benchmarks.quantize import FORMATS
from engine.checkpoint import Checkpoint
from engine.errors import StartupError
from engine.kernels.reference import TorchKernels
from engine.kernels.weights import Quantized
from engine.models.decoder import Decoder
from engine.models.loader import Loader
from engine.parallel import Parallel
from engine.rendezvous import Rendezvous
from tests.support import format_writers as writers
from tests.support.checkpoints import tiny_model
from tests.support.quantized import quantized_model
from tests.support.runners import Bench, assert_close, random_tokens, reference_logits

TOKENS = random_tokens(48)
MODELS = {
    "dense": ("llama", {"num_hidden_layers": 1}),
    "moe": ("qwen3_moe", {"num_hidden_layers": 1, "num_experts": 4}),
    "mla": ("deepseek_v3", {"num_hidden_layers": 2, "n_routed_experts": 4, "n_group": 2}),
    # As in GLM-5, the heads of kv_b_proj start inside blocks.
    "odd mla": ("deepseek_v3", {"num_hidden_layers": 1, "qk_nope_head_dim": 48, "v_head_dim": 64}),
    # Its heads are cut inside groups, at 8 ranks even off multiples of 16. Its MLP is ragged.
    "odd": ("llama", {"head_dim": 24, "intermediate_size": 160, "num_hidden_layers": 1}),
}

INT4 = {"num_bits": 4, "strategy": "group", "group_size": 32}
INT8 = {"num_bits": 8, "strategy": "channel"}
FP8 = {"type": "float", "num_bits": 8, "strategy": "channel"}
RAGGED = FP8 | {"strategy": "block", "block_structure": [128, 128]}
FP4 = INT4 | {"type": "float", "scale_dtype": "torch.uint8", "zp_dtype": "torch.uint8"}
ASYMMETRIC = {"symmetric": False}


class Case(NamedTuple):
    model: str
    writer: object
    config: dict
    widened: tuple[str, ...] = ()
    modules: str = "_proj(_with_mqa)?$"


def compressed_config(layout, groups, ignore=()):
    return {
        "quant_method": "compressed-tensors",
        "format": layout,
        "quantization_status": "compressed",
        "config_groups": {f"group_{index}": group for index, group in enumerate(groups)},
        "ignore": ["lm_head", r"re:.*mlp\.gate$", *ignore],
        "kv_cache_scheme": None,
        "sparsity_config": {},
        "transform_config": {},
    }


def compressed(model, layout, weights, widened=()):
    group = {"targets": ["Linear"], "weights": weights, "format": layout}
    if layout == "int-quantized":  # the library takes integer weights alone for packed ones
        group["input_activations"] = {"num_bits": 8, "strategy": "token", "dynamic": True}
    config = compressed_config(layout, [group])
    return Case(model, writers.compressed(layout, weights), config, widened)


def gptq(**entries):
    usual = {"bits": 4, "group_size": 32, "sym": False, "meta": {"quantizer": ["gptqmodel:7.7.0"]}}
    return {"quant_method": "gptq"} | usual | entries


BLOCKS = {"quant_method": "fp8", "fmt": "e4m3", "weight_block_size": [16, 64]}
WHOLE = {"quant_method": "fp8", "activation_scheme": "static", "weight_block_size": None}
AWQ = {"quant_method": "awq", "bits": 4, "group_size": 32, "version": "gemm", "zero_point": True}
KIMI = r"self_attn|shared_experts|mlp\.(gate|up|down)_proj"
CASES = {
    "fp8 blocks, dense": Case("dense", writers.fp8((16, 64)), BLOCKS),
    "fp8 blocks, mla": Case("mla", writers.fp8((16, 64)), BLOCKS),
    "fp8 ue8m0": Case("moe", writers.fp8((16, 64), "ue8m0"), BLOCKS | {"scale_fmt": "ue8m0"}),
    "fp8 per tensor": Case(
        "mla",
        writers.fp8(None, scales=lambda s: {"weight_scale": s[0, 0], "input_scale": s[0, 0] * 9}),
        WHOLE,
    ),
    "fp8 per channel": Case("dense", writers.fp8("channel"), WHOLE),
    "float, channel": compressed("mla", "float-quantized", FP8, widened=("kv_b_proj",)),
    "float, tensor": compressed("dense", "float-quantized", FP8 | {"strategy": "tensor"}),
    "float, ragged blocks": compressed("odd", "float-quantized", RAGGED),
    "float, ragged blocks, mla": compressed("odd mla", "float-quantized", RAGGED),
    "int8": compressed("dense", "int-quantized", INT8),
    "int8, asymmetric": compressed("dense", "int-quantized", INT8 | ASYMMETRIC),
    "int4 in bytes": compressed("dense", "int-quantized", INT4 | ASYMMETRIC),
    "packed int4": compressed("moe", "pack-quantized", INT4),
    "packed int4, asymmetric": compressed("odd", "pack-quantized", INT4 | ASYMMETRIC),
    "packed int8": compressed("dense", "pack-quantized", INT4 | {"num_bits": 8} | ASYMMETRIC),
    "packed mxfp4": compressed("moe", "mxfp4-pack-quantized", FP4),
    "packed in act-order": compressed(
        "dense", "pack-quantized", INT4 | {"actorder": "group"}
    )._replace(writer=writers.compressed_in_act_order(INT4)),
    "only routed experts": Case(
        "mla",
        writers.by_pattern({KIMI: None, "": writers.compressed("pack-quantized", INT4)}),
        compressed_config(
            "pack-quantized", [{"targets": ["Linear"], "weights": INT4}], [f"re:.*({KIMI}).*"]
        ),
    ),
    "several groups": Case(
        "dense",
        writers.by_pattern(
            {
                "layers.0.self_attn.v_proj": writers.compressed("pack-quantized", INT8),
                "mlp": writers.compressed("float-quantized", FP8),
                "": writers.compressed("pack-quantized", INT4),
            }
        ),
        compressed_config(
            "mixed-precision",
            [
                {"targets": ["Linear"], "weights": INT4, "format": "pack-quantized"},
                {"targets": ["re:.*mlp.*"], "weights": FP8, "format": "float-quantized"},
                {
                    "targets": ["model.layers.0.self_attn.v_proj"],
                    "weights": INT8,
                    "format": "pack-quantized",
                },
            ],
        ),
    ),
    "awq, odd": Case("odd", writers.awq(), AWQ),
    "awq, symmetric": Case("dense", writers.awq(symmetric=True), AWQ | {"zero_point": False}),
    "awq, mla": Case("mla", writers.awq(), AWQ, widened=("kv_b_proj",)),
    "awq, no k_proj": Case(
        "dense", writers.by_pattern({"k_proj": None, "": writers.awq()}), AWQ, ("q_proj", "v_proj")
    ),
    "gptq": Case("odd", writers.gptq(group=64), gptq(group_size=64)),
    "gptq v2": Case("dense", writers.gptq(version=2), gptq(checkpoint_format="gptq_v2")),
    "gptq, 8 bits": Case("dense", writers.gptq(8, group=-1), gptq(bits=8, group_size=-1)),
    "gptq, act-order": Case(
        "moe", writers.gptq(symmetric=True, order=writers.act_order), gptq(sym=True, desc_act=True)
    ),
    "gptq, with the embedding and the head": Case(
        "dense", writers.gptq(), gptq(lm_head=True), modules="embed_tokens|lm_head"
    ),
    "gptq, unequal act-orders": Case(
        "dense",
        writers.by_pattern({"up_proj": writers.gptq(order=writers.act_order), "": writers.gptq()}),
        gptq(desc_act=True),
        widened=("gate_proj", "up_proj"),
    ),
    "gptq, dynamic": Case(
        "dense",
        writers.by_pattern(
            {"o_proj": None, "up_proj": writers.gptq(8, 64, symmetric=True), "": writers.gptq()}
        ),
        gptq(dynamic={"-:.*o_proj": {}, "+:.*up_proj": {"bits": 8, "group_size": 64, "sym": True}}),
    ),
}


@pytest.fixture(scope="module")
def written(tmp_path_factory):
    """A case's folder, and the tensors that it stands for."""

    @cache
    def write(name):
        case, folder = CASES[name], tmp_path_factory.mktemp("format") / "model"
        family, overrides = MODELS[case.model]
        source = tiny_model(family, **overrides)
        return folder, writers.rewrite(source, folder, case.writer, case.config, case.modules)

    return write


class Witness(TorchKernels):
    """Keeps each part that it packs, and notes how much of the checkpoint is mapped meanwhile."""

    def __init__(self, folder=None):
        super().__init__()
        self.parts, self.most_mapped, self._folder = [], 0, folder

    def pack_stack(self, weights, count, **options):
        return super().pack_stack(map(self._see, weights), count, **options)

    def _see(self, parts):
        if self._folder is None:
            self.parts += parts
            return parts
        areas = Path("/proc/self/maps").read_text().splitlines()
        spans = [area.split()[0].split("-") for area in areas if f"{self._folder}/" in area]
        self.most_mapped = max(self.most_mapped, sum(int(b, 16) - int(a, 16) for a, b in spans))
        return parts


class Listener(Loader):
    slices = ()

    def _pack(self, matrices, *others):
        self.slices += tuple(part for parts in matrices for part in parts)
        return super()._pack(matrices, *others)


def load(checkpoint, rank=0, ranks=1, kernels=None, quantization=None, whole_experts=False):
    place, layout = Parallel(rank, ranks, None), checkpoint.shape(16, quantization)
    place.whole_experts = whole_experts
    loader = Listener(checkpoint.config, checkpoint.tensors, layout, kernels or Witness(), place, 1)
    Decoder(loader, checkpoint.build_layer)
    return loader


def parts_of(loader):
    return zip(loader.slices, loader.kernels.parts, strict=True)


def cut_from(weights, part):
    whole = weights[part.name]
    taken = whole[part.rows or range(len(whole))][:, part.columns or range(whole.shape[1])]
    return taken.T if part.transposed else taken


def as_floats(part):
    return part.widen() if isinstance(part, Quantized) else part.float()


@pytest.mark.parametrize("name", CASES)
def test_every_rank_packs_exactly_the_weights_that_the_format_means(name, written):
    folder, meant = written(name)
    checkpoint, stored = Checkpoint.open(str(folder)), load_file(folder / "model.safetensors")
    for rank, ranks in [(0, 1), (3, 4), *([(1, 8), (5, 8)] if CASES[name].model == "odd" else [])]:
        loader = load(checkpoint, rank, ranks)
        for part, packed in parts_of(loader):
            assert torch.equal(as_floats(packed).bfloat16(), cut_from(meant, part).bfloat16()), part
            is_float = part.name in stored and stored[part.name].dtype == torch.bfloat16
            widened = part.name.split(".")[-2] in CASES[name].widened
            widened &= part.transposed or "kv_b_proj" not in part.name
            assert isinstance(packed, Quantized) != (is_float or widened), part
        assert loader.bytes == pytest.approx(checkpoint.rank_bytes(ranks)[rank], rel=0.01)


@pytest.mark.parametrize("name", [name for name in CASES if CASES[name].model in ("moe", "mla")])
def test_whole_experts_stay_quantized_and_mean_the_same(name, written):
    folder, meant = written(name)
    loader = load(Checkpoint.open(str(folder)), 1, 2, whole_experts=True)
    experts = [(part, packed) for part, packed in parts_of(loader) if ".experts." in part.name]
    assert experts
    for part, packed in experts:
        assert isinstance(packed, Quantized)
        assert torch.equal(packed.widen().bfloat16(), meant[part.name].bfloat16()), part


@pytest.mark.parametrize(
    "name",
    [
        "fp8 blocks, dense",
        "fp8 blocks, mla",
        "fp8 ue8m0",
        "float, channel",
        "int8",
        "packed int4",
        "packed int4, asymmetric",
        "only routed experts",
        "several groups",
    ],
)
def test_logits_agree_with_transformers_on_the_same_folder(name, written):
    folder, _ = written(name)
    assert_close(Bench(folder).logits(TOKENS), reference_logits(folder, TOKENS), 0.06, share=0.8)


@pytest.mark.parametrize(
    ("name", "ranks"),
    [
        ("awq, mla", 2),
        ("gptq, act-order", 4),
        ("gptq", 8),
        ("gptq, with the embedding and the head", 2),
    ],
)
def test_ranks_agree_with_transformers_on_the_widened_weights(name, ranks, written, tmp_path):
    """transformers reads AWQ and GPTQ only through gptqmodel, which the tests do not install."""
    folder, meant = written(name)
    widened = shutil.copytree(folder, tmp_path / "widened")
    config = json.loads((folder / "config.json").read_text())
    del config["quantization_config"]
    (widened / "config.json").write_text(json.dumps(config))
    save_file(
        {key: tensor.contiguous() for key, tensor in meant.items()}, widened / "model.safetensors"
    )

    def logits(rank):
        parallel = Parallel.join(rank, ranks, Rendezvous(f"{tmp_path}/rendezvous"), timeout=60)
        return Bench(folder, parallel=parallel).logits(TOKENS)

    with ThreadPoolExecutor(ranks) as pool:
        ours, *_ = pool.map(logits, range(ranks))
    assert_close(ours, reference_logits(widened, TOKENS), 0.06, share=0.8)


def test_gpt_oss_in_mxfp4_has_the_weights_and_logits_that_transformers_gives_it(tmp_path):
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    folder = shutil.copytree(quantized_model("mxfp4", "gpt_oss"), tmp_path / "model")
    # Without `dequantize`, transformers would fetch its kernels from the hub.
    writers.edit_config(folder, quantization_config={"quant_method": "mxfp4", "dequantize": True})
    stored, checked = load_file(folder / "model.safetensors"), 0
    for part, packed in parts_of(load(Checkpoint.open(str(folder)), 1, 4)):
        if ".experts." in part.name:
            prefix, expert, projection, _ = part.name.rsplit(".", 3)
            fused = f"{prefix}.{'down' if projection == 'down_proj' else 'gate_up'}_proj"
            blocks, scales = stored[f"{fused}_blocks"], stored[f"{fused}_scales"]
            whole = convert_moe_packed_tensors(blocks, scales)[int(expert)].T
            own = {"gate_proj": whole[::2], "up_proj": whole[1::2], "down_proj": whole}[projection]
            assert torch.equal(packed.widen(torch.bfloat16), cut_from({part.name: own}, part))
            checked += 1
    assert checked
    assert_close(Bench(folder).logits(TOKENS), reference_logits(folder, TOKENS), 0.06, share=0.6)


@pytest.mark.parametrize("name", [None, "fp8 ue8m0"])
def test_experts_that_are_stored_fused_are_the_same_model(name, written, tmp_path):
    source = written(name)[0] if name else tiny_model("qwen3_moe", **MODELS["moe"][1])
    tensors, prefix = load_file(source / "model.safetensors"), "model.layers.0.mlp.experts"
    for last in ("weight", "weight_scale_inv") if name else ("weight",):
        gate, up, down = (
            torch.stack([tensors.pop(f"{prefix}.{e}.{kind}_proj.{last}") for e in range(4)])
            for kind in ("gate", "up", "down")
        )
        ending = last.removeprefix("weight")
        tensors[f"{prefix}.gate_up_proj{ending}"] = torch.cat([gate, up], 1)
        tensors[f"{prefix}.down_proj{ending}"] = down
    wrapped = {key.replace("model.", "model.language_model."): t for key, t in tensors.items()}
    wrapped["mtp.fc.weight"] = wrapped["model.visual.pos"] = torch.zeros(0, dtype=torch.float64)
    folder = shutil.copytree(source, tmp_path / "fused")
    save_file(wrapped, folder / "model.safetensors")
    fused, plain = (load(Checkpoint.open(str(model)), 1, 2) for model in (folder, source))
    for ours, expected in zip(fused.kernels.parts, plain.kernels.parts, strict=True):
        assert torch.equal(as_floats(ours), as_floats(expected))


@pytest.mark.parametrize(
    ("size", "ranks", "shares"),
    [(2880, 4, [704, 736, 704, 736]), (160, 2, [80, 80]), (40, 4, [10, 10, 10, 10])],
)
def test_an_inner_width_is_cut_between_groups_unless_that_is_too_uneven(size, ranks, shares):
    checkpoint = Checkpoint.open(str(quantized_model("int4")))
    arguments = (checkpoint.config, checkpoint.tensors, checkpoint.shape(16), TorchKernels())
    cuts = [Loader(*arguments, Parallel(r, ranks, None), 1).inner_share(size) for r in range(ranks)]
    assert [len(cut) for cut in cuts] == shares
    assert [unit for cut in cuts for unit in cut] == list(range(size))


@pytest.mark.parametrize(
    ("format", "family"), [(None, "qwen3_moe"), ("awq", "qwen3_moe"), (None, "gpt_oss")]
)
def test_a_stack_of_experts_is_mapped_one_expert_at_a_time(format, family):
    folder = quantized_model(format, family) if format else tiny_model(family)
    witness = Witness(folder)
    load(Checkpoint.open(str(folder)), kernels=witness)
    # The gates and ups of one layer would be a quarter of the file or more.
    assert 0 < witness.most_mapped < 0.22 * (folder / "model.safetensors").stat().st_size
    assert f"{folder}/" not in Path("/proc/self/maps").read_text()


@pytest.mark.parametrize("name", ["gptq, act-order", "packed in act-order"])
def test_the_small_files_foretell_how_much_act_order_pads(name, written, tmp_path):
    folder = written(name)[0]
    small = shutil.copytree(folder, tmp_path / "m", ignore=shutil.ignore_patterns("*.safetensors"))
    foretold, held = (Checkpoint.preview(str(model)).weight_bytes(4) for model in (small, folder))
    assert foretold == pytest.approx(held, rel=0.02)


@pytest.mark.parametrize(
    ("name", "meta", "word", "zeros"),
    [
        ("gptq", {"quantizer": "gptqmodel:0.9.0"}, 0x777776F7, [8, 0, 8, 8, 8, 8, 8, 8]),
        ("gptq", {"quantizer": ["optimum:1.24", "gptqmodel:2.0"]}, 0x7777776F, [0] + [8] * 7),
        ("gptq", None, 0x76543210, [1, 2, 3, 4, 5, 6, 7, 8]),
        ("gptq", None, 0xF7777777, [8] * 7 + [0]),  # no neighbour follows it
        ("gptq", None, 0x7F777777, None),
        ("gptq", {"quantizer": ["auto_gptq:0.7.1"]}, 0xFFFFFFF7, None),
        ("gptq, 8 bits", None, 0xFF7F0F7F, [128, 16, 128, 0]),
        ("gptq, 8 bits", None, 0x7F7F7FFF, None),
    ],
)
def test_gptqs_zero_point_of_0_is_read_only_if_its_neighbours_are_certain(
    name, meta, word, zeros, written, tmp_path
):
    folder = shutil.copytree(written(name)[0], tmp_path / "model")
    writers.edit_config(folder, quantization_config=CASES[name].config | {"meta": meta})
    tensors = load_file(folder / "model.safetensors")
    for key in [key for key in tensors if key.endswith("qzeros")]:
        tensors[key] = torch.full(tensors[key].shape, word).int()
    save_file(tensors, folder / "model.safetensors")
    checkpoint = Checkpoint.open(str(folder))
    if zeros is None:
        with pytest.raises(StartupError, match=r"_proj\.qzeros holds a zero point of 0"):
            load(checkpoint)
    else:
        first = next(part for part in load(checkpoint).kernels.parts if isinstance(part, Quantized))
        assert first.read(slice(0, len(zeros))).zeros[:, 0].tolist() == zeros


def test_a_widened_matrix_is_logged_once(written, caplog):
    with caplog.at_level(logging.WARNING):
        load(Checkpoint.open(str(written("awq, mla")[0])))
    (message,) = caplog.messages
    assert "kv_b_proj is widened to bf16: it is multiplied transposed" in message


def test_quantization_int8_rounds_only_what_the_checkpoint_left_in_floats():
    checkpoint = Checkpoint.open(str(quantized_model("int4")))
    plain, rounded = (load(checkpoint, quantization=option).bytes for option in (None, "int8"))
    assert plain - rounded == 2 * 512 * (128 - 4)  # the embedding and the head
    assert rounded == checkpoint.weight_bytes(1, "int8")


def test_settings_that_change_what_the_same_files_mean_change_the_keys(written, tmp_path):
    folder = shutil.copytree(written("gptq v2")[0], tmp_path / "model")

    def identity(**entries):
        writers.edit_config(folder, quantization_config=gptq(**entries))
        return Checkpoint.open(str(folder)).layout(16).weights

    assert identity() == identity(damp_percent=0.1) != identity(checkpoint_format="gptq_v2")


@pytest.mark.parametrize("format", FORMATS)
def test_the_benchmarks_writer_is_near_its_source_and_stays_its_size(format):
    family, overrides = MODELS["moe"]
    folder = quantized_model(format, family, **overrides)
    source = load_file(tiny_model(family, **overrides) / "model.safetensors")
    loader = load(Checkpoint.open(str(folder)))
    errors = [
        (packed.widen() - source[part.name]).norm() / source[part.name].float().norm()
        for part, packed in parts_of(loader)
        if isinstance(packed, Quantized)
    ]
    assert len(errors) == 4 + 3 * 4
    assert max(errors) < {"int8": 0.007, "fp8": 0.03, "fp8-channel": 0.03}.get(format, 0.125)
    assert loader.bytes == pytest.approx((folder / "model.safetensors").stat().st_size, rel=0.1)
