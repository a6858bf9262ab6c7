"""Finds the store in which `init_process_group` has the ranks meet, while they still wait for each other.

With env:// or tcp://, rank 0 opens a TCP store and waits for all ranks to connect. If one never does, no
group forms, and yet those that wait have to be heard. Torch has no interface for a call in progress, so this
module reads the local variables of its frames. Nothing here imports torch, or touches the network.
"""

from __future__ import annotations

import sys
from typing import NamedTuple

from ranktrack._capture.stacks import locals_of
from ranktrack._transport.store import Address, ProcessGroup, server_address

_C10D = "torch.distributed.distributed_c10d"
_RENDEZVOUS = "torch.distributed.rendezvous"
_INIT_METHOD = "_default_pg_init_method"
"""Torch keeps the default group's `init_method` in this private variable."""


class Rendezvous(NamedTuple):
    """This process's part in a group that is being formed."""

    address: Address
    rank: int
    size: int


def in_progress() -> Rendezvous | None:
    """Returns the rendezvous that a thread waits in, if this process has reached its store or opens it."""
    call = locals_of(_C10D, "init_process_group")
    if not (call and _opens_tcp_store(call.get("init_method"))):
        return None
    if call.get("store") is not None:
        address = server_address(call["store"])
        return Rendezvous(address, call["rank"], call["world_size"]) if address else None
    opening = locals_of(_RENDEZVOUS, "_create_c10d_store")
    if opening and opening.get("rank") == 0 and opening.keys() >= {"hostname", "port", "world_size"}:
        return Rendezvous((opening["hostname"], opening["port"]), 0, opening["world_size"])
    return None


def address_of(group: ProcessGroup) -> Address | None:
    """Returns the address that `in_progress` gave while the default group was being formed, if it gave any.

    All ranks get the same answer, whenever they ask. So those that have connected early and those that have
    not use the same keys. A store that the program has passed in may be shared with other jobs under a
    prefix, and has no such address.
    """
    # The group exists a moment before torch notes its method, so a call in progress is asked first.
    call = locals_of(_C10D, "init_process_group")
    method = call.get("init_method") if call else getattr(sys.modules.get(_C10D), _INIT_METHOD, None)
    return server_address(group.store) if group.store is not None and _opens_tcp_store(method) else None


def _opens_tcp_store(init_method: object) -> bool:
    """Returns False too for a torch without the private variable, since the ranks could then disagree."""
    is_known = hasattr(sys.modules.get(_C10D), _INIT_METHOD)
    return is_known and isinstance(init_method, str) and init_method.startswith(("env://", "tcp://"))
