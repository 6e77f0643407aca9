#!/usr/bin/env bash
# Checks `valuetree serve` with real clients, which it installs into a folder: clients.sh FOLDER.
set -euo pipefail
folder=$(realpath -m "$1")
cd "$(dirname "$0")/../.."

if [ ! -x "$folder/bin/guidellm" ]; then
    "${PYTHON:-python3}" -m venv "$folder"
    "$folder/bin/pip" install --quiet "$(grep '^torch==' constraints.txt)"
    "$folder/bin/pip" install --quiet --no-compile 'lm-eval[api,hf]==0.4.13' guidellm==0.8.1
fi
if [ ! -x "$folder/apps/bin/litellm" ]; then
    "${PYTHON:-python3}" -m venv "$folder/apps"
    "$folder/apps/bin/pip" install --quiet --no-compile langchain-openai==1.8.11 litellm==1.115.1
fi
"${VALUETREE_PYTHON:-.venv/bin/python}" -m tests.servers.clients "$folder"
