"""Prints the results of `bench heads --json` and `bench train --json` beside what the design aims at on an H100."""

import json
import sys
from pathlib import Path

TREE = "hsm:tree=learned_classes"

heads, train = (json.loads(Path(name).read_text()) for name in sys.argv[1:])
times = heads["milliseconds"]
peer = min((name for name in times if not name.startswith(TREE)), key=times.get)
print(heads["machine"])
print(f"the tree's step: {times[TREE]:.2f} ms (the aim is 0.7 or less)")
print(f"against the best peer, {peer}: {times[peer] / times[TREE]:.1f} times as fast (the aim is 5 or more)")
print(f"a step of wt103_hsm: {train['step_ms']:.2f} ms (the aim is 5 or less)")
