"""Takes a rare fingerprint of the DDP replicas that an optimizer updates, with no call by the script.

`_diagnosis/rules/consistency.py` compares them. The steps are fixed, so the ranks need not agree on them. A
fingerprint reads each parameter once, which is a small part of what one optimizer step does.
"""

from __future__ import annotations

import contextlib
import gc
import sys
import weakref
import zlib
from typing import Any, NamedTuple

from ranktrack._model.replicas import replica_key
from ranktrack._runtime.warnings import Warnings
from ranktrack._worker.consistency import ConsistencyReporter

_INTERVAL = 64
"""A fingerprint is taken every so many steps, and before that at each power of two."""
_MOST_OPTIMIZERS = 4
"""Further optimizers are not watched, since each costs one search through the process's objects."""
_AVERAGING_HOOKS = ("ddp_comm_hooks.default_hooks", "ddp_comm_hooks.powerSGD_hook")
"""The communication hooks in these modules give all ranks the same gradient. Others need not."""


class _Replica(NamedTuple):
    """This rank's copy of one DDP module."""

    module: weakref.ref[Any]
    group_size: int
    group: int
    """This is a checksum of the group's ranks."""
    is_first: bool
    """The first rank of a group sends the names of the parameters."""


class ReplicaWatch:
    """Owns weak references to the DDP modules that each optimizer updates. The training thread calls it."""

    def __init__(self, consistency: ConsistencyReporter, warn: Warnings) -> None:
        self._consistency = consistency
        self._warn = warn
        self._replicas: dict[int, list[_Replica]] = {}

    def after_step(self, optimizer: Any, optimizer_number: int, step: int) -> None:
        """Takes a fingerprint if one is due. An error is one warning, and ends the watch of the optimizer."""
        if optimizer_number >= _MOST_OPTIMIZERS:
            return
        try:
            if optimizer_number not in self._replicas:
                self._replicas[optimizer_number] = _find_replicas(optimizer)
            replicas = self._replicas[optimizer_number]
            replicas[:] = [replica for replica in replicas if _is_meant_to_be_equal(replica.module())]
            if replicas and (step % _INTERVAL == 0 or step.bit_count() == 1):
                self._take_fingerprints(replicas, optimizer, optimizer_number, step)
        except Exception as error:
            self._replicas[optimizer_number] = []
            self._warn(f"DDP's replicas are no longer compared ({error!r}). Training goes on", "replicas")

    def _take_fingerprints(self, replicas: list[_Replica], optimizer: Any, number: int, step: int) -> None:
        places = _places(optimizer)
        keys = set()
        for replica in replicas:
            parameters = _shared_parameters(replica.module(), places)
            if not parameters:
                continue
            # One optimizer may update two modules with the same names, and a module may be wrapped twice.
            first_place = places[id(next(iter(parameters.values())))]
            key = replica_key(replica.group_size, [replica.group, number, first_place, *parameters])
            if key not in keys:
                keys.add(key)
                self._consistency.add_replica(key, step, parameters, with_names=replica.is_first)


def _find_replicas(optimizer: Any) -> list[_Replica]:
    """Asks the garbage collector for the DDP modules, since nothing leads from a parameter to its module."""
    dist = sys.modules["torch"].distributed
    if not (dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1):
        return []
    classes = [sys.modules["torch"].nn.parallel.DistributedDataParallel]
    for each in classes:
        classes += each.__subclasses__()
    places = _places(optimizer)
    replicas = []
    for module in gc.get_referrers(*classes):
        is_built = type(module) in classes and "reducer" in vars(module)
        if is_built and _shared_parameters(module, places):
            with contextlib.suppress(KeyError, ValueError):  # torch may not know the group, as torchft's.
                ranks = dist.get_process_group_ranks(module.process_group)
                if len(ranks) > 1:
                    group = zlib.crc32(repr(ranks).encode())
                    replicas.append(
                        _Replica(weakref.ref(module), len(ranks), group, dist.get_rank() == ranks[0])
                    )
    return replicas


def _is_meant_to_be_equal(module: Any) -> bool:
    """Returns whether DDP has kept the module in step with its peers. It reads DDP's private attributes.

    It has not after a step under `no_sync`, as in Local SGD. With `join`, the ranks' step counts part.
    """
    if module is None or not module.require_forward_param_sync or module._join_config.enable:
        return False
    for hook, _ in module._comm_hooks:
        if not str(getattr(hook, "__module__", "")).endswith(_AVERAGING_HOOKS):
            return False
    return True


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
