"""Simulated ranks in one process: real buffers, channels, encoding and reducer, and no clock."""

from ranktrack._coordinator.reducer import Reducer
from ranktrack._model.aggregations import MetricNames
from ranktrack._model.messages import Finished, Metrics, decode_messages
from ranktrack._worker.buffer import Buffer
from ranktrack._worker.channel import Channel


class World:
    """The test decides what arrives when."""

    def __init__(self, size):
        self.warnings, self.delivered, self.points = [], [], {}
        self.reducer = Reducer(MetricNames(self._warn), self._warn)
        self._now, self._round = 0.0, 0
        self._buffers = [Buffer(self._warn, lambda: None) for _ in range(size)]
        self._channels = [Channel(buffer.keys, self._warn) for buffer in self._buffers]
        for channel in self._channels:
            channel.open()
            channel.continue_from({})

    def log(self, rank, *args, **kwargs):
        self._buffers[rank].log(*args, **kwargs)

    def flush(self, rank, end_points=False):
        self._channel(rank).flush(end_points=end_points)

    def finish(self, rank):
        self._channel(rank).finish()

    def all_reduce(self):
        channels = list(map(self._channel, range(len(self._channels))))
        self._round += 1
        for channel in channels:
            channel.start_round(self._round)

    def tick(self, ranks=None, seconds=0.0, limit=1 << 30, final=False):
        self._now += seconds
        for rank in range(len(self._channels)) if ranks is None else ranks:
            batch = self._channel(rank).outbox.take(limit)
            for message in decode_messages(batch) if batch else ():
                if isinstance(message, Finished):
                    self.reducer.finish(rank)
                elif isinstance(message, Metrics):
                    self.reducer.add(rank, message)
        for block in self.reducer.collect(len(self._channels), self._now, hold=0.1, final=final):
            for step, row in zip(block.steps, block.values, strict=True):
                for key, value in zip(block.keys, row, strict=True):
                    self.points[key, block.round, block.lap, block.visit, step] = value
                    if block.whole:
                        self.delivered.append((key, step, value))

    def drain(self):
        self.tick(final=True)

    def _channel(self, rank):
        """With all that the rank has logged."""
        if calls := self._buffers[rank].take():
            self._channels[rank].add_calls(calls, self._round)
        return self._channels[rank]

    def _warn(self, text, topic=None):
        self.warnings.append(text)
