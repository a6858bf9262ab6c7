"""Takes a rare fingerprint of the DDP replicas that an optimizer updates, with no call by the script.

`_diagnosis/rules/consistency.py` compares them. The ranks need not agree on the steps, which are the powers
of two and the multiples of an interval. A fingerprint reads each parameter once, which is a small part of
what one optimizer step does.
"""

from __future__ import annotations

import gc
import sys
import weakref
import zlib
from typing import Any, NamedTuple

from ranktrack._model.replicas import replica_key
from ranktrack._runtime.warnings import Warnings
from ranktrack._worker.consistency import ConsistencyReporter

_LEAST_INTERVAL = 64
"""Fingerprints are this many steps apart, or as many as there are tensors, since each needs a kernel."""
_MOST_OPTIMIZERS = 4
"""A run's further optimizers are not watched, since each costs one search through the process's objects."""
_AVERAGING_HOOKS = ("ddp_comm_hooks.default_hooks", "ddp_comm_hooks.powerSGD_hook")
"""The communication hooks in these modules give all ranks the same gradient. Others need not."""


class _Replica(NamedTuple):
    """This rank's copy of one DDP module."""

    module: weakref.ref[Any]
    identity: int
    """This is equal for the copies in one group, and for no others."""
    group_size: int
    interval: int
    is_first: bool
    """The first rank of a group sends the names of the parameters."""


class ReplicaWatch:
    """Owns weak references to the DDP modules that each optimizer updates. The training thread calls it."""

    def __init__(self, consistency: ConsistencyReporter, warn: Warnings) -> None:
        self._consistency = consistency
        self._warn = warn
        self._replicas: dict[int, list[_Replica]] = {}
        self._searches_left = _MOST_OPTIMIZERS

    def begin_run(self) -> None:
        self._searches_left = _MOST_OPTIMIZERS

    def after_step(self, optimizer: Any, optimizer_number: int, step: int) -> None:
        """Takes a fingerprint if one is due. An error is one warning, and ends the watch of the optimizer."""
        try:
            replicas = self._replicas.get(optimizer_number)
            if replicas is None:
                replicas = _find_replicas(optimizer, optimizer_number) if self._searches_left > 0 else []
                self._searches_left -= 1
                self._replicas[optimizer_number] = replicas
            for replica in replicas:
                module = replica.module()
                # After a step under `no_sync`, as in Local SGD, the replicas may differ for good.
                if module is None or not module.require_forward_param_sync:
                    kept = [each for each in self._replicas[optimizer_number] if each is not replica]
                    self._replicas[optimizer_number] = kept
                elif (step % replica.interval == 0 or step.bit_count() == 1) and _is_comparable(module):
                    parameters = _shared_parameters(module, _places(optimizer))
                    key = replica_key(replica.group_size, [replica.identity, *parameters])
                    self._consistency.add_replica(key, step, parameters, with_names=replica.is_first)
        except Exception as error:
            self._replicas[optimizer_number] = []
            self._warn(f"DDP's replicas are no longer compared ({error!r}). Training goes on", "replicas")


def _find_replicas(optimizer: Any, number: int) -> list[_Replica]:
    """Asks the garbage collector for the DDP modules, since nothing leads from a parameter to its module."""
    torch = sys.modules["torch"]
    dist = torch.distributed
    if not (dist.is_available() and dist.is_initialized()):
        return []
    classes = _with_subclasses(torch.nn.parallel.DistributedDataParallel)
    modules = [
        each for each in gc.get_referrers(*classes) if type(each) in classes and "reducer" in vars(each)
    ]
    replicas = []
    for module in modules:
        try:
            ranks = dist.get_process_group_ranks(module.process_group)
        except (KeyError, ValueError):  # torch does not know a group that is destroyed, or a library's own.
            continue
        places = _places(optimizer)
        parameters = _shared_parameters(module, places)
        if parameters and len(ranks) > 1:
            # The places tell apart two modules with the same names, which one optimizer may update.
            layout = [places[id(parameter)] for parameter in parameters.values()]
            identity = zlib.crc32(repr([ranks, number, layout]).encode())
            is_first = dist.get_rank() == ranks[0]
            interval = max(_LEAST_INTERVAL, len(parameters))
            replicas.append(_Replica(weakref.ref(module), identity, len(ranks), interval, is_first))
    return replicas


def _with_subclasses(base: Any) -> list[Any]:
    return [base, *(each for subclass in base.__subclasses__() for each in _with_subclasses(subclass))]


def _is_comparable(module: Any) -> bool:
    """Returns whether the replicas should be equal at equal counts of steps, which `join` lets part.

    It reads two of DDP's private attributes.
    """
    origins = [str(getattr(hook, "__module__", "")) for hook, _ in module._comm_hooks]
    return not module._join_config.enable and all(origin.endswith(_AVERAGING_HOOKS) for origin in origins)


def _places(optimizer: Any) -> dict[int, int]:
    """Returns the position of each of the optimizer's parameters, by its id."""
    parameters = (parameter for group in optimizer.param_groups for parameter in group["params"])
    return {id(parameter): place for place, parameter in enumerate(parameters)}


def _shared_parameters(module: Any, places: dict[int, int]) -> dict[str, Any]:
    """Returns the plain parameters whose gradients DDP averages, and which the optimizer updates."""
    plain = sys.modules["torch"].nn.Parameter
    return {
        name: parameter
        for name, parameter in module.module.named_parameters()
        if id(parameter) in places
        and type(parameter) is plain
        and parameter.requires_grad
        and parameter.is_floating_point()
        and (parameter.is_cuda or parameter.is_cpu)  # Reading from any other device would wait for it.
        and name not in module.parameters_to_ignore
    }
