import pytest
import torch

from tests.support.simgraph import SimCuda
from valuetree.decode.backends.kernels import PLAIN
from valuetree.decode.backends.tree import TreeMode

MODES = {"cpu": TreeMode(), "kernel": TreeMode(PLAIN), "graphs": TreeMode(PLAIN, graphs=True)}


@pytest.fixture
def simulated_graphs(monkeypatch):
    cuda = SimCuda()
    monkeypatch.setattr(torch, "get_device_module", lambda device: cuda)


@pytest.fixture(params=MODES)
def mode(request, simulated_graphs):
    """Each way in which the tree back end reads positions, all on the CPU."""
    return MODES[request.param]
