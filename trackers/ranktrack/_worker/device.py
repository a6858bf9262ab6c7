"""Takes the values of GPU tensors without making the training thread wait for the GPU."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any


class Snapshot:
    """Numbers and one-element tensors as they are now, readable once the devices get that far."""

    def __init__(self, values: Sequence[Any]) -> None:
        import torch

        self.plain: list[float] = [value if isinstance(value, int | float) else 0.0 for value in values]
        alike: dict[tuple[torch.device, torch.dtype], list[int]] = {}
        for index, value in enumerate(values):
            if isinstance(value, torch.Tensor):
                alike.setdefault((value.device, value.dtype), []).append(index)
        # Stacking copies on the device, in stream order, so later in-place changes come too late.
        self._copies = [
            (
                places,
                torch.stack([values[i].detach().reshape(()) for i in places]).to("cpu", non_blocking=True),
            )
            for places in alike.values()
        ]
        self.devices = [device for device in dict.fromkeys(d for d, _ in alike) if device.type == "cuda"]
        self._events = [torch.cuda.current_stream(device).record_event() for device in self.devices]

    def is_ready(self) -> bool:
        import torch

        for device, event in zip(self.devices, self._events, strict=True):
            with torch.cuda.device(device):  # a new thread starts on device 0, and would open a context there
                if not event.query():
                    return False
        return True

    def values(self) -> list[float]:
        for places, copy in self._copies:
            for place, value in zip(places, copy.tolist(), strict=True):
                self.plain[place] = value
        return self.plain
