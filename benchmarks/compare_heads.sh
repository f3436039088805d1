#!/usr/bin/env bash
# Trains each head on one config, then prints a table and plots perplexity against time. Run it again to resume.
#   [OUT=runs/heads] benchmarks/compare_heads.sh CONFIG HEAD[:option=value,...] ... [-- key=value ...]
set -euo pipefail

if (($# < 2)) || [[ $2 == -- ]]; then
  echo "usage: [OUT=runs/heads] $0 CONFIG HEAD[:option=value,...] ... [-- key=value ...]" >&2
  exit 2
fi
out=${OUT:-runs/heads} config=$1 heads=() runs=()
shift
while (($#)) && [[ $1 != -- ]]; do heads+=("$1") && shift; done
shift $(($# > 0))

for head in "${heads[@]}"; do
  IFS=:, read -ra parts <<<"name=$head"
  runs+=("$out/${head//[^[:alnum:]._]/-}")
  lmtrain fit --config "$config" "${parts[@]/#/head.}" "$@" "run.dir=${runs[-1]}" >&2
done
lmtrain compare "${runs[@]}" --plot "$out/perplexity.png"
echo "The plot is $out/perplexity.png" >&2
