"""Converts a model for llama.cpp: python -m tests.servers.gguf_file MODEL FILE.gguf"""

import os
import subprocess
import sys
from tempfile import TemporaryDirectory

import transformers

from tests.servers.places import LLAMA


def convert(name, file):
    """In fp32. Saving it first gives GPT-2's weights the names that the converter expects."""
    with TemporaryDirectory() as folder:
        for kind in (transformers.AutoModelForCausalLM, transformers.AutoTokenizer):
            kind.from_pretrained(name).save_pretrained(folder)
        converter = LLAMA / "source/vendor/llama.cpp/convert_hf_to_gguf.py"
        command = [sys.executable, converter, folder, "--outtype", "f32", "--outfile", file]
        environment = os.environ | {"PYTHONPATH": str(LLAMA / "converter")}
        subprocess.run(command, env=environment, check=True, capture_output=True)
    return file


if __name__ == "__main__":
    convert(*sys.argv[1:])
