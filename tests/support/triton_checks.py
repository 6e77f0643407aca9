"""What test_triton.py runs, each in a process of its own."""

import sys

import numpy as np
import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from valuetree.decode.backends import kernels, triton_kernels
from valuetree.decode.backends.pool import Pool
from valuetree.models.attention import Layer

LAYERS = [Layer(0), Layer(0, window=70), Layer(0, cap=1.5), Layer(0, 9, None, torch.arange(6.0))]


def interpreted():
    torch.manual_seed(0)
    pool = Pool()
    trunk = pool.new_block(300)
    branch = pool.new_block(150, trunk.slots[:100])
    slots = torch.from_numpy(np.array([trunk.slots[0], trunk.slots[-1], branch.slots[-1]]))
    lengths = torch.tensor([1, 300, 150])
    ancestors = torch.from_numpy(pool.ancestors)
    paths = triton_kernels.find_paths(ancestors, slots, lengths, pool.longest)
    assert paths[1, :300].tolist() == trunk.slots[::-1].tolist()
    assert paths[2, :150].tolist() == branch.slots[::-1].tolist()
    plain_paths = kernels.find_paths(ancestors, slots, lengths, 300)
    queries = torch.randn(3, 6, 12) / 2
    keys, values = torch.randn(pool.capacity, 2, 12), torch.randn(pool.capacity, 2, 20)
    for programs in (1, 24):  # Whole paths, and split ones.
        triton_kernels._ENOUGH_PROGRAMS = programs
        for layer in LAYERS:
            found = triton_kernels.attend(layer, queries, keys, values, paths, lengths)
            expected = kernels.attend(layer, queries, keys, values, plain_paths, lengths)
            torch.testing.assert_close(found, expected, atol=1e-5, rtol=0)


def compile_for_an_h100(kernel, types, constants):
    names = [name for name in kernel.arg_names if name not in constants]
    signature = dict(zip(names, types, strict=True)) | dict.fromkeys(constants, "constexpr")
    source = ASTSource(kernel, signature, constants)
    binary = triton.compile(source, GPUTarget("cuda", 90, 32), {"num_stages": 2})
    assert binary.asm["cubin"]
    assert binary.metadata.shared < 96 * 1024  # Smaller GPUs have no more.


def compiled():
    types = ["*i32", "i32", "*i64", "*i64", "*i32", "i32"]
    compile_for_an_h100(triton_kernels._find_paths, types, {"LEVELS": 12, "BLOCK": 256})
    constants = {"SPLITS": 16, "V": 128, "VP": 128}
    compile_for_an_h100(triton_kernels._merge, ["*fp32", "*fp32", "*bf16"], constants)
    for rows, layer in ((1, Layer(0, 9, 30.0, torch.zeros(32))), (256, Layer(0))):  # An 8B Llama's.
        queries = torch.empty(rows, 32, 128, dtype=torch.bfloat16)
        shape = triton_kernels.shape_of(layer, queries, queries[:, :8])
        outputs = ["*fp32" if shape["SPLITS"] > 1 else "*bf16"] * 2
        types = [*["*bf16"] * 3, "*i32", "i32", "*i64", "i32", "fp32", "*bf16", *outputs]
        compile_for_an_h100(triton_kernels._attend, types, shape)


if __name__ == "__main__":
    {"interpreted": interpreted, "compiled": compiled}[sys.argv[1]]()
