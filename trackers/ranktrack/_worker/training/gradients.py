"""Measures the rank's own gradient of one early parameter, before it is reduced.

The parameter is found in autograd's graph, and not in an optimizer. The graph has the unsharded parameter
under FSDP and ZeRO, and has none that is frozen or unused. An early one is chosen, since a NaN that arises
anywhere in the backward pass flows on to it.
"""

from __future__ import annotations

import math
import sys
from collections.abc import Callable, Sequence
from typing import Any

from ranktrack._worker.compiling import never_compiled, skip_frames

_SMALL = 1 << 16
"""The norm of a parameter with at most this many elements costs next to nothing."""


def early_parameter(outputs: Sequence[Any]) -> Any:
    """Returns the first small parameter in the first third of a graph, or else the smallest there, if any."""
    torch = sys.modules["torch"]
    waiting = [output.grad_fn for output in outputs if getattr(output, "grad_fn", None)]
    seen = set(waiting)
    uses = []
    while waiting:
        node = waiting.pop()
        for earlier, _ in node.next_functions:
            leaf = getattr(earlier, "variable", None)
            if isinstance(leaf, torch.nn.Parameter):
                uses.append((node._sequence_nr(), leaf))
            elif earlier is not None and earlier not in seen:
                seen.add(earlier)
                waiting.append(earlier)
    uses.sort(key=lambda use: use[0])
    early = [parameter for _, parameter in uses[: math.ceil(len(uses) / 3)]]
    # Between its uses, a parameter of ZeRO's third stage is empty, and keeps its size in `ds_numel`.
    return min(early, key=lambda each: max(getattr(each, "ds_numel", each.numel()), _SMALL), default=None)


class Probe:
    """A hook on one parameter, which hands each of its gradients to `take`.

    It has no reference to the parameter, not even a weak one, which would keep torch from swapping it.
    """

    def __init__(self, parameter: Any, take: Callable[[Probe, Any], None]) -> None:
        torch = sys.modules["torch"]
        is_compiling = torch.compiler.is_dynamo_compiling

        def hook(gradient: Any) -> None:
            if not is_compiling():
                take(self, gradient)

        self.is_half = parameter.dtype is torch.float16
        never_compiled(hook)
        skip_frames()
        self._handle = parameter.register_hook(torch.utils.hooks.unserializable_hook(hook))

    def is_on(self, parameter: Any) -> bool:
        return self._handle.id in (parameter._backward_hooks or ())

    def remove(self) -> None:
        self._handle.remove()


def norm_of(gradient: Any) -> Any:
    """Returns the norm as a number, or as a tensor on a GPU, or None if it is not to be had.

    A DTensor may hold other ranks' gradients already, and reading from an accelerator other than CUDA waits.
    """
    torch = sys.modules["torch"]
    is_cpu = gradient.is_cpu
    if type(gradient) is not torch.Tensor or not (is_cpu or gradient.is_cuda):
        return None
    if gradient.requires_grad:
        gradient = gradient.detach()
    if gradient.layout is not torch.strided:
        gradient = gradient._values() if gradient.is_sparse else gradient.values()
    if gradient.itemsize < 4:  # The norm of finite halves can be too large for a half.
        norm = torch.linalg.vector_norm(gradient, dtype=torch.float32)
    else:
        norm = torch.linalg.vector_norm(gradient)
    return norm.item() if is_cpu else norm
