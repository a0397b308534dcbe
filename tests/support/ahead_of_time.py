"""`python -m tests.support.ahead_of_time ARCH` compiles what real models launch, without a GPU.

The models run on torch's meta device, whose tensors have shapes but no values. So an op that reads
a value back, or that leaves a tensor on the host, fails here too. It prints a line per kernel.
"""

import json
import re
import subprocess
import sys
import tempfile
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget

from benchmarks.gpu.shapes import LLAMA_3_8B, random_checkpoint
from engine.kernels.cuda import blocks, rowwise
from engine.kernels.cuda.candidates import matmul_tiles
from engine.kernels.cuda.matmul import multiply
from engine.kernels.cuda.ops import TritonKernels
from engine.kernels.cuda.tiles import Tuning
from engine.kernels.weights import INT8, Scheme
from engine.parallel import Parallel
from engine.plan import Row, StepPlan
from engine.ranks.runner import Runner
from kv_cache.keys import BlockRef
from tests.support.attention_shapes import attend_sparsely, attend_with_sinks, empty
from tests.support.parts import SCHEMES, random_order, random_part

SHARED_BYTES = {80: 163 * 1024, 86: 99 * 1024, 89: 99 * 1024, 90: 227 * 1024}
META = torch.device("meta")
_ONE_LAYER = LLAMA_3_8B | {"num_hidden_layers": 1}
MODELS = {
    "Llama-3-8B": _ONE_LAYER,
    "Gemma-3-12B": _ONE_LAYER
    | {
        "model_type": "gemma3_text",
        "hidden_size": 3840,
        "intermediate_size": 15_360,
        "num_attention_heads": 16,
        "head_dim": 256,
        "sliding_window": 1024,
    },
    "Qwen3.5-9B": LLAMA_3_8B
    | {
        "model_type": "qwen3_5_text",
        "num_hidden_layers": 2,
        "full_attention_interval": 2,
        "num_attention_heads": 16,
        "num_key_value_heads": 4,
    },
    "DeepSeek-V3": _ONE_LAYER
    | {
        "model_type": "deepseek_v3",
        "hidden_size": 7168,
        "num_attention_heads": 128,
        "num_key_value_heads": 128,
        "first_k_dense_replace": 0,
    },
    # Its five matrices have three shapes, which is quicker to compile.
    "invariant": _ONE_LAYER | {"intermediate_size": 4096, "vocab_size": 6144},
}


def compile_instead_of_launching(arch, case):
    """Returns the hashes of the kernels, which it adds to. `case()` names what is launching."""
    target = GPUTarget("cuda", arch, 32)
    triton.runtime.driver.set_active(
        SimpleNamespace(
            get_current_device=lambda: 0,
            get_current_stream=lambda _: 0,
            get_current_target=lambda: target,
        )
    )
    run, seen = triton.JITFunction.run, set()

    def compile_only(self, *args, grid, warmup, **named):
        assert all(arg.is_meta for arg in args if isinstance(arg, torch.Tensor)), self
        assert grid[0] < 2**31, grid
        assert all(side < 2**16 for side in grid[1:]), grid
        if case() == "Qwen3.5-9B" and self.__name__ in ("_attend", "_merge"):
            return  # Gemma's heads are as wide, and take the same tiles
        kernel = run(self, *args, grid=grid, warmup=True, **named)
        if kernel.hash not in seen:
            seen.add(kernel.hash)
            print(json.dumps({"model": case(), **_describe(kernel), **named}), flush=True)

    triton.JITFunction.run = compile_only
    return seen


def main(arch):
    seen = compile_instead_of_launching(arch, lambda: model)
    for model in MODELS:
        checkpoint = random_checkpoint(MODELS[model], META)
        layout, kernels = checkpoint.layout(16), TritonKernels(META)
        kernels.tuning = Tuning(model == "invariant", shared_bytes=SHARED_BYTES[arch])
        runner = Runner(checkpoint, layout, kernels, Parallel.single(), 4096)
        state = bytes(4 * layout.state_blocks)
        data = torch.empty(4, layout.kv_heads, layout.unit_bytes, dtype=torch.uint8, device=META)
        runner.attach(data, 2)
        runner.rehearse(4096, 4096)
        runner.rehearse(4096, 128)  # MLA's short rows take other kernels
        compiled = len(seen)
        runner.rehearse(4001, 3000)
        assert len(seen) == compiled, "another count of tokens compiled a kernel anew"
        previous = torch.empty(1, dtype=torch.int64, device=META)
        runner.run(StepPlan([Row([-1], 0, [bytes(4)], 1, state)]), previous)
        compiled = len(seen)
        # Prompts of which the last layer skips all tokens but one, or all.
        runner.run(StepPlan([Row([0] * 40, 0, [bytes(12)], logits, state) for logits in (1, 0)]))
        assert len(seen) == compiled, "skipping the last layer compiled a kernel anew"
    model = "split"
    router = kernels.pack(torch.empty(256, 7168, device=META))
    tile = matmul_tiles(kernels.tuning, 16, router, 1)[0]
    multiply(torch.empty(1, 7168, dtype=torch.bfloat16, device=META), router, empty(1, 256), tile)
    model, kernels.tuning = "fp8 KV", Tuning(shared_bytes=SHARED_BYTES[arch])
    attend_with_sinks(kernels, 1, "fp8")
    attend_sparsely(kernels, 512, "fp8")
    model = "quantized"
    _launch_quantized(Tuning(shared_bytes=SHARED_BYTES[arch]))
    blocks.gather(data, [1])
    blocks.checksums(layout, data, range(layout.kv_heads), [BlockRef(bytes(32), 0, 0, 16, 0)])


def _launch_quantized(tuning):
    """Each encoding, and each shape of tile, at least once."""
    kernels = TritonKernels(META)
    kernels.tuning = tuning
    for scheme, tokens, activation, count, order in [
        (SCHEMES["fp8 blocks"], 512, None, 1, None),
        (SCHEMES["mxfp4"], 1, "clamped_swiglu", 2, None),
        (Scheme("int4", 128, torch.float16, zeros=True), 512, "silu", 2, random_order(2880, 0)),
        (INT8, 40, None, 1, None),
    ]:
        parts = [random_part(scheme, 128, 2880, order)] * 2
        bias = torch.zeros(count, 256)
        matrix = kernels.pack_stack([parts] * count, count, bias=bias, activation=activation)
        kernels.linear_heads(torch.empty(tokens, count * 2880, device=META), matrix)
    rowwise.embed(torch.empty(8, dtype=torch.int32, device=META), matrix, 1.0, 0)


def _describe(kernel):
    with tempfile.NamedTemporaryFile() as file:
        file.write(kernel.asm["cubin"])
        file.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "--dump-resource-usage", file.name]
        usage = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    registers, stack = re.search(r"REG:(\d+) STACK:(\d+)", usage).groups()
    ptx = kernel.asm["ptx"]
    return {
        "name": kernel.name,
        "shared": kernel.metadata.shared,
        "registers": int(registers),
        "stack": int(stack),
        "tensor_cores": bool(re.search(r"mma\S*\.f32\.bf16\.bf16", ptx)),
        "pipelined": "cp.async" in ptx,
    }


if __name__ == "__main__":
    main(int(sys.argv[1]))
