"""The Triton kernels with no GPU: in Triton's interpreter, and compiled for an H100."""

import os
import subprocess
import sys
from importlib.util import find_spec

import pytest

pytestmark = pytest.mark.skipif(not find_spec("triton"), reason="pip install triton")


@pytest.mark.parametrize("check", ["interpreted", "compiled"])
def test_the_kernels(check, tmp_path):
    """Triton chooses between the two when it is imported."""
    own = {"TRITON_INTERPRET": str(int(check == "interpreted")), "TRITON_CACHE_DIR": str(tmp_path)}
    command = [sys.executable, "-m", "tests.support.triton_checks", check]
    done = subprocess.run(command, capture_output=True, text=True, env=os.environ | own)
    assert done.returncode == 0, done.stderr
