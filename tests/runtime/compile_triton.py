"""Compiles each Triton kernel to machine code, which needs no GPU, and prints what the code holds, as JSON lines."""

import json
import re
import subprocess
from pathlib import Path

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from lmtrain.heads.sampled.importance_triton import sampled_errors, sampled_gradients, sampled_losses
from lmtrain.heads.tree.loss_triton import constants, score_paths, sum_paths, sum_rows
from lmtrain.inputs.features_triton import hash_ngrams
from lmtrain.model.copying import attention_triton
from lmtrain.model.copying.attention_triton import attend, sum_keys
from lmtrain.model.copying.pointer import CachePointer
from lmtrain.sparse.adam_triton import square_rows, update_rows
from lmtrain.sparse.rows_triton import add_runs, fill_requests, take_rows, tile

TYPES = {
    "*i64": "target order ids text factors wanted ordered_slots slots excess reach",
    "*i32": "row_start row_node parent slot first_column below",
    "*i8": "touched weight_flags bias_flags",
    "*fp64": "probs",
    "*bf16": "products from_negatives of_negatives",
    "i64": "first",
    "i32": "tokens words columns rows count width capacity steps past size tensors negatives draws "
    "table_stride values_stride found_stride query_stride row_stride bias_stride scale_stride",
    "fp32": "factor max_norm",
}
OWN_TYPES = {
    sampled_losses: {"rows": "*fp32"},
    sampled_errors: {"errors": "*bf16"},
    sampled_gradients: {"rows": "*fp32"},
    hash_ngrams: {"found": "*i64"},
    square_rows: {"table": "*i64"},
    update_rows: {"table": "*i64"},
}
FULL, EXACT = constants(512, torch.bfloat16), constants(512, torch.float32)
TINY = constants(1, torch.float16) | {"tokens": 1, "columns": 1}  # Triton makes a 1 a constant
KEYS = [attention_triton.constants(CachePointer(dim, 1, 0).width) for dim in (256, 260, 4096)]
RUNNING = {"MATCHES": 3, "HAS_REACH": False}
CASES = [
    (90, score_paths, FULL | {"HAS_EXTRA": False}),
    (90, sum_paths, FULL),
    (90, sum_rows, FULL | {"TOKENS": 64, "HAS_FLAGS": True, "ADDS": True}),
    (90, score_paths, EXACT | {"HAS_EXTRA": True}),
    (90, square_rows, {"TENSORS": 16, "tensors": 1}),
    (90, update_rows, {"TENSORS": 256}),
    (90, add_runs, tile(512) | {"HAS_FLAGS": True}),
    (90, take_rows, tile(512)),
    (90, fill_requests, {"BLOCK": 1024}),
    (90, hash_ngrams, {"HISTORY": 2, "LAST_FACTOR": 8, "BLOCK": 256}),
    *((90, attend, keys | RUNNING | {"IS_BACKWARD": False}) for keys in KEYS),
    *((90, attend, keys | RUNNING | {"IS_BACKWARD": True}) for keys in KEYS),
    (90, attend, KEYS[-1] | {"MATCHES": 3, "HAS_REACH": True, "IS_BACKWARD": True}),
    *((90, sum_keys, keys) for keys in KEYS),
    *((90, kernel, {"DIM": 512}) for kernel in (sampled_losses, sampled_gradients)),
    (90, sampled_errors, {}),
    (80, score_paths, TINY | {"HAS_EXTRA": True}),
    (80, sum_paths, TINY),
    (80, sum_rows, TINY | {"TOKENS": 64, "rows": 1, "HAS_FLAGS": False, "ADDS": False}),
    (
        80,
        add_runs,
        tile(1) | dict.fromkeys(["width", "table_stride", "values_stride", "count", "rows", "HAS_FLAGS"], 1),
    ),
    (80, fill_requests, {"BLOCK": 1024, "count": 1, "capacity": 1}),
    (
        80,
        attend,
        attention_triton.constants(16)
        | RUNNING
        | {"MATCHES": 0, "IS_BACKWARD": True, "steps": 1, "past": 1, "size": 1},
    ),
    (80, sum_keys, attention_triton.constants(16) | {"steps": 1, "size": 1}),
]
WIDE_CASES = [
    case
    for dim in (1001, 4096)
    for case in [
        (90, score_paths, constants(dim, torch.bfloat16) | {"HAS_EXTRA": False}),
        (90, sum_paths, constants(dim, torch.bfloat16)),
        (90, sum_rows, constants(dim, torch.bfloat16) | {"TOKENS": 64, "HAS_FLAGS": True, "ADDS": True}),
        (90, sampled_losses, {"DIM": dim}),
        (90, sampled_gradients, {"DIM": dim}),
    ]
]
# At some widths the assembler spills a few values with registers to spare, so that more programs run at once.
FEW_BYTES = 32

for case in CASES + WIDE_CASES:
    capability, kernel, fixed = case
    types = {name: kind for kind, names in TYPES.items() for name in names.split()} | OWN_TYPES.get(kernel, {})
    types |= dict.fromkeys(fixed, "constexpr")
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
        "may_spill": FEW_BYTES if case in WIDE_CASES else 0,
        "registers": int(re.search(r"REG:(\d+)", usage)[1]),
    }
    print(json.dumps(found), flush=True)
