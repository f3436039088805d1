#!/usr/bin/env bash
# Installs everything, then trains for about a minute on Python's standard library. Arguments are overrides.
set -euo pipefail
cd "$(dirname "$0")/.."
scripts/setup.sh
.venv/bin/lmtrain fit --config quickstart "$@"

cat <<'NEXT'

Try next, after `source .venv/bin/activate`:
  lmtrain tree show runs/quickstart --html tree.html --context "for i in"    # the word classes that it learned
  lmtrain fit --config quickstart head.tree=huffman run.dir=runs/huffman     # the classic tree, to compare
  lmtrain fit data.train=YOUR.txt run.dir=runs/mine                          # your own text
  lmtrain bench heads --skip-full                                            # every head against torch's
  lmtrain list                                                               # heads, encoders and config keys
NEXT
