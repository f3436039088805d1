"""What torch can't do with lmtrain's kernels. Each limit is declared here, so that it never gives a wrong result."""

import sys
from collections.abc import Callable
from functools import cache, partial, wraps
from typing import ParamSpec, TypeVar

import torch

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")

_NOT_IN_A_GRAPH = (
    "lmtrain's heads, tables and RowAdam run outside the compiled graph, because their shapes depend on the ids and "
    "their gradients are sparse. Compile without fullgraph=True, or compile only the encoder"
)


def outside_graph(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """`torch.compiler.disable`, without importing the compiler, which takes over a second."""
    disabled = cache(partial(torch.compiler.disable, function))

    @wraps(function)
    def call(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        if torch.compiler.is_compiling():
            torch._dynamo.graph_break(msg=_NOT_IN_A_GRAPH)  # noqa: SLF001
            return torch.compiler.disable(function)(*args, **kwargs)
        # The compiler may have given up on this frame, and would still trace the frames below it.
        return (disabled() if "torch._dynamo" in sys.modules else function)(*args, **kwargs)

    return call


def first_order(backward: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """For a backward pass that autograd can't differentiate.

    torch's `once_differentiable` raises in only some cases, and in the others drops terms of the second derivative.
    """

    @wraps(backward)
    def checked(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        if torch.is_grad_enabled():  # in a backward pass, this means create_graph=True
            raise RuntimeError("lmtrain's heads and tables have no second derivative, so create_graph=True is refused")
        return backward(*args, **kwargs)

    return checked
