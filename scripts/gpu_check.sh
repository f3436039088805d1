#!/usr/bin/env bash
# Everything that needs a GPU, on a node with no network and nothing of lmtrain's installed. See --help.
set -euo pipefail
exec "${PYTHON:-python3}" "$(dirname "$0")/gpu_check.py" "$@"
