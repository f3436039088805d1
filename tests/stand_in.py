"""A stand-in for a GPU, on which a tensor left on the CPU is an error, and operators and waits are counted.

Its tensors wrap CPU tensors, so values are real. A process can register it only once, and torch then takes it for its
accelerator, so only the process that tests/device/test_stand_in.py starts imports this module.
"""

from contextlib import contextmanager
from dataclasses import dataclass, field

import torch
from interpreter import ask_for_triton
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes, return_and_correct_aliasing
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.backend_registration import _DummyBackendModule, _setup_privateuseone_for_python_backend


class Backend(_DummyBackendModule):
    def get_amp_supported_dtype(self):
        return [torch.float16, torch.bfloat16]


_setup_privateuseone_for_python_backend("standin", Backend())
DEVICE, aten = torch.device("standin", 0), torch.ops.aten

# On CUDA these read a value, or have a result whose size depends on the values.
WAITING = {
    *("_local_scalar_dense", "equal", "is_nonzero", "nonzero", "masked_select", "bincount", "multinomial"),
    *("_unique2", "unique_dim", "unique_consecutive", "_coalesce"),
}
COPIES = {"_to_copy", "copy_"}
# These change no memory on the device, although their schemas don't say so.
METADATA = {"_unsafe_view", "sparse_dim", "dense_dim", "_nnz", "is_coalesced", "_coalesced_", "unsafe_split"}


class OnDevice(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    @staticmethod
    def __new__(cls, inner):
        layout = {"layout": inner.layout} if inner.is_sparse else {"strides": inner.stride()}
        offset = {} if inner.is_sparse else {"storage_offset": inner.storage_offset()}
        tensor = cls._make_wrapper_subclass(cls, inner.shape, dtype=inner.dtype, device=DEVICE, **layout, **offset)
        tensor.inner = inner
        return tensor

    def __repr__(self):
        return f"OnDevice({self.inner})"

    def data_ptr(self):
        return self.inner.data_ptr()

    def tolist(self):
        return self.cpu().tolist()

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        return _run(func, args, kwargs or {})


@dataclass
class Work:
    operators: list = field(default_factory=list)  # all that launch a kernel, allocate or copy
    views: list = field(default_factory=list)
    waits: list = field(default_factory=list)

    @property
    def launches(self):
        return [name for name in self.operators if "empty" not in name]


_counts, _pinned, _recordings = [], {}, []


def _record(kind, name):
    for work in _counts:
        getattr(work, kind).append(name)


def _waits(name, args, kwargs, result_on_device):
    if name in COPIES:
        source = args[name == "copy_"]
        if isinstance(source, OnDevice):
            return not (result_on_device or kwargs.get("non_blocking"))
        return not (
            source.untyped_storage().data_ptr() in _pinned and (kwargs.get("non_blocking") or args[2:] == (True,))
        )
    indices = args[1] if name in ("index", "index_put", "index_put_", "_index_put_impl_") else ()
    by_mask_or_from_host = any(i is not None and (i.dtype == torch.bool or i.is_cpu) for i in indices)
    return name in WAITING or by_mask_or_from_host or (name == "repeat_interleave" and "output_size" not in kwargs)


def _run(func, args, kwargs):
    name, tensors = func.__name__.split(".")[0], [leaf for leaf in tree_leaves((args, kwargs)) if torch.is_tensor(leaf)]
    if name in ("is_pinned", "_pin_memory"):
        if name == "is_pinned":
            return args[0].untyped_storage().data_ptr() in _pinned
        copy = args[0].clone()
        return (
            _pinned.setdefault(copy.untyped_storage().data_ptr(), copy)
            if copy.numel()
            else _pinned.setdefault(0, copy).new_empty(copy.shape, dtype=copy.dtype)
        )
    asked, has_ours = kwargs.get("device"), any(isinstance(tensor, OnDevice) for tensor in tensors)
    result_on_device = has_ours if asked is None else torch.device(asked).type == DEVICE.type
    if not has_ours and not result_on_device:
        return func(*args, **kwargs)
    if name == "copy_":
        result_on_device = isinstance(args[0], OnDevice)
    elif name not in COPIES and has_ours:
        # As on CUDA, a scalar may stay on the host, and so may the indices into a tensor on the device.
        exempt = tree_leaves(args[1]) if name in ("index", "index_put", "index_put_", "_index_put_impl_") else ()
        for tensor in tensors:
            if not isinstance(tensor, OnDevice) and tensor.dim() and not any(tensor is each for each in exempt):
                raise RuntimeError(f"{name} got tensors on two devices")
    _record("views" if func.is_view or name in METADATA else "operators", name)
    if _waits(name, args, kwargs, result_on_device):
        _record("waits", name)

    inner_args, inner_kwargs = tree_map_only(OnDevice, lambda tensor: tensor.inner, (args, kwargs))
    if asked is not None:
        inner_kwargs["device"] = torch.device("cpu")
    result = _recordings[0].add(func, inner_args, inner_kwargs) if _recordings else func(*inner_args, **inner_kwargs)
    if torch.Tag.inplace_view in func.tags:  # such as transpose_, after which the wrapper needs the new shape too
        return return_and_correct_aliasing(func, args, kwargs, OnDevice(result))
    if func._schema.is_mutable:
        wrappers = {id(tensor.inner): tensor for tensor in tensors if isinstance(tensor, OnDevice)}
        return tree_map_only(torch.Tensor, lambda inner: wrappers.get(id(inner), inner), result)
    return tree_map_only(torch.Tensor, OnDevice, result) if result_on_device else result


def _lstm_cell(input_gates, hidden_gates, cell, input_bias, hidden_bias):
    i, f, g, o = (input_gates + hidden_gates + input_bias + hidden_bias).chunk(4, 1)
    cell = f.sigmoid() * cell + i.sigmoid() * g.tanh()
    return o.sigmoid() * cell.tanh(), cell, cell.new_empty(0)


def _gru_cell(input_gates, hidden_gates, hidden, input_bias, hidden_bias):
    (ir, iz, i_new), (hr, hz, h_new) = (input_gates + input_bias).chunk(3, 1), (hidden_gates + hidden_bias).chunk(3, 1)
    new = (i_new + (ir + hr).sigmoid() * h_new).tanh()
    return new + (iz + hz).sigmoid() * (hidden - new), hidden.new_empty(0)


_library = torch.library.Library("aten", "IMPL")
_library.impl("_thnn_fused_lstm_cell", _lstm_cell, "AutogradPrivateUse1")
_library.impl("_thnn_fused_gru_cell", _gru_cell, "AutogradPrivateUse1")
# torch.tensor(..., device=) and a few others reach the backend past any dispatch mode.
for _operator in (aten.empty.memory_format, aten.empty_strided.default):
    _library.impl(_operator, lambda *args, _func=_operator, **kwargs: _run(_func, args, kwargs), "PrivateUse1")
_library.impl(
    "_copy_from", lambda source, to, non_blocking=False: _run(aten.copy_.default, (to, source), {}), "PrivateUse1"
)


class Mode(TorchDispatchMode):
    """Catches the operators that make a tensor on the device from none."""

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        return _run(func, args, kwargs or {})


@contextmanager
def counting():
    _counts.append(work := Work())
    try:
        yield work
    finally:
        _counts.pop()


class Graph:
    """Stands in for a CUDA graph. Recording changes no memory, and a replay runs the same operators on the same."""

    def __init__(self):
        self.calls = []

    def rehearse(self, work):
        return work()

    def record(self, work):
        _recordings.append(self)
        try:
            with counting() as counted, torch.random.fork_rng(devices=[]):
                result = work()
        finally:
            _recordings.clear()
        assert not counted.waits, counted.waits
        return result

    def add(self, func, args, kwargs):
        if func.is_view or torch.Tag.inplace_view in func.tags or func.__name__.split(".")[0] in METADATA:
            return func(*args, **kwargs)
        if func._schema.is_mutable:
            self.calls.append((func, args, kwargs, ()))
            return kwargs.get("out", args[0])
        result = func(*args, **kwargs)
        made = [tensor.zero_() for tensor in tree_leaves(result) if torch.is_tensor(tensor)]  # zeros are valid ids
        self.calls.append((func, args, kwargs, [tensor.detach() for tensor in made]))
        return result

    def replay(self):
        with _disable_current_modes(), torch.no_grad():
            for func, args, kwargs, made in self.calls:
                found = [tensor for tensor in tree_leaves(func(*args, **kwargs)) if torch.is_tensor(tensor)]
                for place, values in zip(made, found, strict=False):
                    place.copy_(values)


def interpret_triton(monkeypatch):
    """Runs each Triton launch in the interpreter, and counts it as one operator."""
    ask_for_triton(monkeypatch)
    from triton.runtime.interpreter import InterpretedFunction

    run = InterpretedFunction.run

    def launch(kernel, *args, **kwargs):
        assert all(isinstance(arg, OnDevice) for arg in args if torch.is_tensor(arg)), "a pointer to the host"
        _record("operators", kernel.fn.__name__)
        args = kernel, *(arg.inner if torch.is_tensor(arg) else arg for arg in args)
        with _disable_current_modes():
            return _recordings[0].calls.append((run, args, kwargs, ())) if _recordings else run(*args, **kwargs)

    monkeypatch.setattr(InterpretedFunction, "run", launch)
