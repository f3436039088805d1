"""Compiles each Triton kernel to machine code, which needs no GPU, and prints what the code holds, as JSON lines."""

import json
import re
import subprocess
from pathlib import Path

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from lmtrain.heads.kernels.tree_triton import constants, score_paths, sum_paths, sum_rows
from lmtrain.sparse.adam_triton import update_rows

TREE_TYPES = {
    "*i64": "target order",
    "*i32": "row_start row_node parent slot first_column below",
    "i32": "tokens words columns rows",
}
ADAM_TYPES = {"*i64": "rows", "i32": "count width", "fp32": "grad_scale rate1 rate2 step_size eps shrink"}
FULL, EXACT = constants(512, torch.bfloat16), constants(512, torch.float32)
TINY = constants(1, torch.float16) | {"tokens": 1, "columns": 1}  # Triton makes a 1 a constant
ADAM = {"ROWS": 2, "COLUMNS": 512, "HAS_ROWS": True, "HAS_FIRST": True, "ROWWISE": True}
ADAM_OF_A_VECTOR = dict.fromkeys(ADAM, False) | {"ROWS": 1024, "COLUMNS": 1, "width": 1, "count": 1}
CASES = [
    (90, score_paths, FULL | {"HAS_EXTRA": False}),
    (90, sum_paths, FULL),
    (90, sum_rows, FULL | {"TOKENS": 64}),
    (90, score_paths, EXACT | {"HAS_EXTRA": True}),
    (90, update_rows, ADAM),
    (80, score_paths, TINY | {"HAS_EXTRA": True}),
    (80, sum_paths, TINY),
    (80, sum_rows, TINY | {"TOKENS": 64, "rows": 1}),
    (80, update_rows, ADAM_OF_A_VECTOR),
]

for capability, kernel, fixed in CASES:
    listed = ADAM_TYPES if kernel is update_rows else TREE_TYPES
    types = {name: kind for kind, names in listed.items() for name in names.split()} | dict.fromkeys(fixed, "constexpr")
    signature = {name: types.get(name, "*fp32") for name in kernel.arg_names}
    aligned = {(index,): [["tt.divisibility", 16]] for index, kind in enumerate(signature.values()) if kind[0] == "*"}
    compiled = triton.compile(ASTSource(kernel, signature, fixed, aligned), GPUTarget("cuda", capability, 32))
    Path("kernel.cubin").write_bytes(compiled.asm["cubin"])
    usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", "kernel.cubin"], text=True)
    found = {
        "kernel": compiled.name,
        "factor": str(fixed.get("FACTOR")),
        "mma": sorted(set(re.findall(r"mma\.\S*\.(f32\.\w+\.\w+)", compiled.asm["ptx"]))),
        "spilled": int(re.search(r"STACK:(\d+)", usage)[1]),
        "registers": int(re.search(r"REG:(\d+)", usage)[1]),
    }
    print(json.dumps(found))
