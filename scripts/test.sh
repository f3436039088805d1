#!/usr/bin/env bash
# Installs everything, then runs the tests. Arguments go to pytest.
set -euo pipefail
cd "$(dirname "$0")/.."
scripts/setup.sh dev
# Three workers keep two cores busy, since some tests mostly wait for a timeout.
exec .venv/bin/python -m pytest --numprocesses 3 --dist loadgroup "$@"
