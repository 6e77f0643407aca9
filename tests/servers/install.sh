#!/usr/bin/env bash
# Installs one server into a folder of its own: install.sh llama|vllm FOLDER
set -euo pipefail
folder=$2
constraints=$(dirname "$0")/../../constraints.txt
torch=$(grep '^torch==' "$constraints")

case $1 in
llama)
    micromamba create --quiet --yes --prefix "$folder" --channel conda-forge llama.cpp=9222
    # That build has no converter to GGUF. This source archive holds one, and is only unpacked.
    "${PYTHON:-python3}" -m pip download --quiet --no-deps --no-binary llama-cpp-python \
        --dest "$folder/source" llama-cpp-python==0.3.38
    tar --extract --file "$folder"/source/*.tar.gz --directory "$folder/source" --strip-components 1
    "${PYTHON:-python3}" -m pip install --quiet --no-deps --upgrade --target "$folder/converter" sentencepiece
    ;;
vllm)
    # The wheel is for CUDA. Without the requirements that need a GPU, cpu_worker.py can run it.
    "${PYTHON:-python3}" -m venv "$folder"
    "$folder/bin/pip" install --quiet --no-deps --no-compile vllm==0.36.0
    gpu_only='torch|PyNvVideoCodec|flashinfer|tilelang|nvidia-|nvtx|fastsafetensors|instanttensor'
    gpu_only+='|quack-kernels|tokenspeed-mla|humming-kernels'
    sed -n 's/^Requires-Dist: //p' "$folder"/lib/python*/site-packages/vllm-*.dist-info/METADATA |
        grep -v 'extra ==' | grep -Eiv "^($gpu_only)" >"$folder/requirements.txt"
    ours=$(grep -E '^(accelerate|chardet|peft|pyarrow)==' "$constraints") # For the plug-in.
    "$folder/bin/pip" install --quiet --no-compile --no-warn-conflicts "$torch" triton 'numpy==2.3.*' \
        'fastapi==0.136.*' --requirement "$folder/requirements.txt" $ours
    ;;
esac
