"""Simulated ranks in one process: real buffers, channels, encoding and reducer, and no clock."""

from ranktrack._coordinator.reducer.reducer import Reducer
from ranktrack._model.aggregations import MetricNames
from ranktrack._model.entries import TextEntry
from ranktrack._model.messages import Finished, MetricMessage, decode_messages
from ranktrack._worker.channel import Channel
from ranktrack._worker.metrics.buffer import Buffer


class World:
    """A job in which the test decides what arrives when.

    The ranks log into their buffers, and nothing reaches the reducer until the test calls `tick`.
    """

    def __init__(self, size, diagnose=True):
        self.warnings = []
        self.blocks = []
        self.points = {}  # It maps (key, round, lap, visit, step) to the latest value.
        self.delivered = []  # It lists the complete points, as (key, step, value).
        self.reports = []  # It lists every version of every finding.
        self.texts = {}
        self.reducer = Reducer(MetricNames(self._warn), self._warn, diagnose=diagnose)
        self._now = 0.0
        self._round = 0
        self._buffers = [Buffer(self._warn, lambda: None) for _ in range(size)]
        self._channels = [Channel(buffer.keys, self._warn) for buffer in self._buffers]
        for channel in self._channels:
            channel.open()
            channel.continue_from({})

    @property
    def findings(self):
        """The latest version of each finding."""
        return list({(finding.kind, finding.key): finding for finding in self.reports}.values())

    def log(self, rank, *args, **kwargs):
        self._buffers[rank].log(*args, **kwargs)

    def flush(self, rank, end_points=False):
        self._channel(rank).let_points_complete(ends_points=end_points)

    def finish(self, rank):
        self._channel(rank).finish()

    def all_reduce(self):
        channels = list(map(self._channel, range(len(self._channels))))
        self._round += 1
        for channel in channels:
            channel.start_round(self._round)

    def tick(self, ranks=None, seconds=0.0, limit=1 << 30, final=False):
        """Lets `seconds` pass, gives the reducer up to `limit` bytes from each of `ranks`, and reduces."""
        self._now += seconds
        for rank in range(len(self._channels)) if ranks is None else ranks:
            batch = self._channel(rank).outbox.take(limit)
            for message in decode_messages(batch) if batch else ():
                if isinstance(message, Finished):
                    self.reducer.finish(rank)
                elif isinstance(message, MetricMessage):
                    self.reducer.add(rank, message)
        for block in self.reducer.collect(len(self._channels), self._now, hold=0.1, final=final):
            self.blocks.append(block)
            for step, row in zip(block.steps, block.values, strict=True):
                for key, value in zip(block.keys, row, strict=True):
                    self.points[key, block.round, block.lap, block.visit, step] = value
                    if block.complete:
                        self.delivered.append((key, step, value))
        hosts = {rank: f"node{rank // 8}" for rank in range(len(self._channels))}
        for item in self.reducer.values.take(hosts, self._now, final=final):
            if isinstance(item, TextEntry):
                self.texts[item.name] = item.text
            else:
                self.reports.append(item)

    def drain(self):
        """Takes all that is left, as at the end of a run."""
        self.tick(final=True)

    def _channel(self, rank):
        """Returns the rank's channel, after moving into it all that the rank has logged."""
        while calls := self._buffers[rank].take():
            self._channels[rank].add_calls(calls, self._round)
        return self._channels[rank]

    def _warn(self, text, topic=None):
        self.warnings.append(text)
