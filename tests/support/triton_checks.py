"""What test_triton.py runs, each in a process of its own."""

import sys
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import triton
from triton.backends.compiler import GPUTarget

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


def compiled():
    """Each launch goes as far as it can with no GPU: its arguments are read, and it is compiled."""

    def compile_only(kernel, grid):
        return lambda *given, **named: binaries.append(kernel.warmup(*given, grid=grid, **named))

    binaries = []
    h100 = SimpleNamespace(
        get_current_target=lambda: GPUTarget("cuda", 90, 32),
        get_current_device=lambda: 0,
        get_current_stream=lambda device: 0,
    )
    triton.runtime.driver.set_active(h100)
    triton.JITFunction.__getitem__ = compile_only
    ancestors = torch.zeros(12, 99, dtype=torch.int32)
    store = torch.empty(99, 8, 128, dtype=torch.bfloat16)  # An 8B Llama's.
    for rows, layer in ((1, Layer(0, 9, 30.0, store[0, 0, :32])), (256, Layer(0))):
        ones = torch.ones(rows, dtype=torch.long)
        paths = triton_kernels.find_paths(ancestors, ones, ones, 4096)
        triton_kernels.attend(layer, store.new_empty(rows, 32, 128), store, store, paths, ones)
    assert len(binaries) == 5
    assert all(binary.asm["cubin"] for binary in binaries)
    assert max(binary.metadata.shared for binary in binaries) < 96 * 1024  # As on smaller GPUs.
    triton_kernels._ENOUGH_PROGRAMS = 1
    with pytest.raises(kernels.KernelError, match="CompilationError"):
        triton_kernels.attend(layer, torch.empty(1, 32, 128), store, store, paths, ones)


if __name__ == "__main__":
    {"interpreted": interpreted, "compiled": compiled}[sys.argv[1]]()
