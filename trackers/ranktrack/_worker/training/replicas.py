"""Takes a rare fingerprint of the DDP replicas that an optimizer updates, with no call by the script.

`_diagnosis/rules/consistency.py` compares them. The ranks need not agree on the steps, which are the powers
of two, the multiples of an interval, and the last. A fingerprint reads each parameter once, which is a small
part of what one optimizer step does.
"""

from __future__ import annotations

import contextlib
import dataclasses
import gc
import sys
import threading
import weakref
import zlib
from typing import Any

from ranktrack._model.evidence import Fingerprint
from ranktrack._runtime.warnings import Warnings
from ranktrack._worker.consistency import ConsistencyReporter

_LEAST_INTERVAL = 64
"""Fingerprints are this many steps apart, or as many as there are tensors, since each needs a kernel."""
_MOST_OPTIMIZERS = 4
"""A run's further optimizers are not watched, since each costs one search through the process's objects."""
_AVERAGING_HOOKS = ("ddp_comm_hooks.default_hooks", "ddp_comm_hooks.powerSGD_hook")
"""The communication hooks in these modules give all ranks the same gradient. Others need not."""
_AVERAGERS = "torch.distributed.algorithms.model_averaging.averagers"


@dataclasses.dataclass
class _Replica:
    """This rank's copy of one DDP module. It keeps no module and no tensor's memory alive."""

    wrapper: weakref.ref[Any]
    module: weakref.ref[Any]
    """This is the module inside, which is still there while its wrapper is being freed."""
    key: str
    """This is equal for the copies in one group, and for no others."""
    names: frozenset[str]
    group_size: int
    interval: int
    is_first: bool
    """The first rank of a group sends the names of the parameters."""
    counter: Any
    """This empty tensor shares the last parameter's count of writes."""
    uncompared: tuple[int, int] | None = None
    """If the latest step has had no fingerprint, this has that step and the count of writes after it."""


class ReplicaWatch:
    """Owns weak references to the DDP modules that each optimizer updates. The training thread calls it."""

    def __init__(self, consistency: ConsistencyReporter, warn: Warnings) -> None:
        self._consistency = consistency
        self._warn = warn
        self._replicas: dict[int, list[_Replica]] = {}
        self._searches_left = _MOST_OPTIMIZERS
        self._thread: int | None = None
        consistency.after_training = self._compare_last_steps

    def begin_run(self) -> None:
        self._searches_left = _MOST_OPTIMIZERS

    def after_step(self, optimizer: Any, optimizer_number: int, step: int) -> None:
        """Takes a fingerprint if one is due. An error is one warning, and ends the watch of the optimizer."""
        try:
            replicas = self._replicas.get(optimizer_number)
            if replicas is None:
                replicas = self._find(optimizer, optimizer_number) if self._searches_left > 0 else []
                self._searches_left -= 1
                self._replicas[optimizer_number] = replicas
            for replica in replicas:
                wrapper = replica.wrapper()
                replica.uncompared = None
                is_due = step % replica.interval == 0 or step.bit_count() == 1
                # After a step under `no_sync`, as in Local SGD, the replicas may differ for good.
                has_synced = wrapper is not None and wrapper.require_forward_param_sync
                if not has_synced or (is_due and not _is_comparable(wrapper)):
                    kept = [each for each in self._replicas[optimizer_number] if each is not replica]
                    self._replicas[optimizer_number] = kept
                elif is_due:
                    self._compare(replica, step, is_last=False)
                else:
                    replica.uncompared = step, replica.counter._version
        except Exception as error:
            self._replicas[optimizer_number] = []
            self._warn(f"DDP's replicas are no longer compared ({error!r}). Training goes on", "replicas")

    def _compare(self, replica: _Replica, step: int, *, is_last: bool) -> None:
        module = replica.module()
        if module is not None:
            parameters = {name: each for name, each in module.named_parameters() if name in replica.names}
            names = tuple(parameters) if replica.is_first else ()
            blank = Fingerprint(
                replica.key, (0, step, 0), "", names=names, replicas=replica.group_size, is_last=is_last
            )
            self._consistency.add_replica(blank, parameters)

    def _compare_last_steps(self, freed: weakref.ref[Any] | None = None) -> None:
        """Takes a last fingerprint of the replica whose wrapper is being `freed`, or else of all.

        One that has been written to since its last step, as by loading the best checkpoint, is left out.
        """
        if not self._consistency.is_attached or threading.get_ident() != self._thread:
            return
        with contextlib.suppress(Exception):  # The training is over, and its device may be gone.
            for replica in [each for replicas in self._replicas.values() for each in replicas]:
                if replica.uncompared and (freed is None or freed is replica.wrapper):
                    step, writes = replica.uncompared
                    replica.uncompared = None
                    if replica.counter._version == writes:
                        self._compare(replica, step, is_last=True)

    def _find(self, optimizer: Any, number: int) -> list[_Replica]:
        torch = sys.modules["torch"]
        dist = torch.distributed
        if not (dist.is_available() and dist.is_initialized()):
            return []
        self._thread = threading.get_ident()
        replicas = []
        for wrapper in _find_wrappers():
            try:
                ranks = dist.get_process_group_ranks(wrapper.process_group)
            except (KeyError, ValueError):  # torch does not know a destroyed group, or a library's own.
                continue
            places = _places(optimizer)
            parameters = _shared_parameters(wrapper, places)
            if parameters and len(ranks) > 1:
                # The places tell apart two modules with the same names, which one optimizer may update.
                layout = {name: places[id(parameter)] for name, parameter in parameters.items()}
                counter = [*parameters.values()][-1].detach()
                counter.data = counter.new_empty(0)
                replica = _Replica(
                    wrapper=weakref.ref(wrapper, self._compare_last_steps),
                    module=weakref.ref(wrapper.module),
                    key=str(zlib.crc32(repr([ranks, number, layout]).encode())),
                    names=frozenset(parameters),
                    group_size=len(ranks),
                    interval=max(_LEAST_INTERVAL, len(parameters)),
                    is_first=dist.get_rank() == ranks[0],
                    counter=counter,
                )
                replicas.append(replica)
        return replicas


def _find_wrappers() -> list[Any]:
    """Asks the garbage collector for the DDP modules, since nothing leads from a parameter to its module.

    It returns none if the process has one of torch's averagers, which are for Local SGD.
    """
    classes = _with_subclasses(sys.modules["torch"].nn.parallel.DistributedDataParallel)
    averagers = _with_subclasses(sys.modules[_AVERAGERS].ModelAverager) if _AVERAGERS in sys.modules else []
    found = gc.get_referrers(*classes, *averagers)
    if any(type(each) in averagers for each in found):
        return []
    return [each for each in found if type(each) in classes and "reducer" in vars(each)]


def _with_subclasses(base: Any) -> list[Any]:
    return [base, *(each for subclass in base.__subclasses__() for each in _with_subclasses(subclass))]


def _is_comparable(wrapper: Any) -> bool:
    """Returns whether the replicas should be equal at equal counts of steps, which `join` lets part.

    It reads two of DDP's private attributes.
    """
    origins = [str(getattr(hook, "__module__", "")) for hook, _ in wrapper._comm_hooks]
    return not wrapper._join_config.enable and all(origin.endswith(_AVERAGING_HOOKS) for origin in origins)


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
