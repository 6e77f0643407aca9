import pytest

from tests.support.serving import serving
from valuetree import Decoder


@pytest.fixture(scope="package")
def served(assets, run):
    """Another model than the run's, under the run as a proxy."""
    with serving(model=assets.llama, proxy=str(run), method="guided", strength=3) as server:
        yield server


@pytest.fixture(scope="package")
def decoder(assets, run):
    """What the server's methods must agree with."""
    return Decoder(assets.llama, proxy=run)


@pytest.fixture(scope="package")
def plain(assets):
    """What its unsteered model must agree with."""
    return Decoder(assets.llama)
