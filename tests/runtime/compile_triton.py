"""Compiles each Triton kernel to machine code, which needs no GPU, and prints its name and target."""

import re

import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from lmtrain.heads.kernels.tree_triton import sum_rows, walk_paths
from lmtrain.sparse.adam_triton import update_rows

TYPES = {
    "*i64": "order step_start step_group step_slot stop error_start row_start row_group touched rows",
    "i32": "dim count width",
    "fp32": "grad_scale rate1 rate2 step_size eps shrink",
}
FIRST = {"first": "*i64"}
CASES = [
    (walk_paths, {"ROOT_BLOCK": 256, "CHILDREN": 8, "COLUMNS": 512, "HAS_EXTRA": False}, FIRST),
    # Triton makes a 1 a constant.
    (walk_paths, {"ROOT_BLOCK": 256, "CHILDREN": 16, "COLUMNS": 1, "HAS_EXTRA": True, "dim": 1}, FIRST),
    (sum_rows, {"TOKENS": 16, "COLUMNS": 256}, FIRST),
    (update_rows, {"ROWS": 2, "COLUMNS": 512, "HAS_ROWS": True, "HAS_FIRST": True, "ROWWISE": True}, {}),
    (
        update_rows,
        {"ROWS": 1024, "COLUMNS": 1, "HAS_ROWS": False, "HAS_FIRST": False, "ROWWISE": False, "width": 1, "count": 1},
        {},
    ),
]

for kernel, constants, special in CASES:
    types = {name: kind for kind, names in TYPES.items() for name in names.split()}
    types |= special | dict.fromkeys(constants, "constexpr")
    source = ASTSource(kernel, {name: types.get(name, "*fp32") for name in kernel.arg_names}, constants)
    for capability in (80, 90):
        compiled = triton.compile(source, GPUTarget("cuda", capability, 32))
        assert compiled.asm["cubin"].startswith(b"\x7fELF")
        print(compiled.name, re.search(r"\.target (sm_\w+)", compiled.asm["ptx"])[1])
