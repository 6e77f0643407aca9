from functools import partial

import pytest

from tests.support.serving import serving
from valuetree import Decoder
from valuetree.commands import serve
from valuetree.serve.models import ServedModels


@pytest.fixture(scope="package")
def served(assets, run):
    """Another model than the run's, under the run as a proxy."""
    with serving(model=assets.llama, proxy=str(run), strength=3, max_new_tokens=5) as server:
        yield server


@pytest.fixture(scope="package")
def serving_gpt2(assets):
    """Starts servers that differ only in their limits, and so share one loading."""
    loaded = ServedModels(*serve.check({}, {"model": assets.gpt2, "max_new_tokens": 5}))
    return partial(serving, loaded=loaded, model=assets.gpt2)


@pytest.fixture(scope="package")
def decoder(assets, run):
    """What the server's methods must agree with."""
    return Decoder(assets.llama, proxy=run)


@pytest.fixture(scope="package")
def plain(assets):
    """What its unsteered model must agree with."""
    return Decoder(assets.llama)
