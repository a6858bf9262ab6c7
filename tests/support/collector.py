"""A backend that keeps the records as they come."""


class Collector:
    """Pass an instance to `make_tracker`. It then runs in a thread of the same process."""

    url = "collector://run"

    def __init__(self):
        self.info = None
        self.records = []

    def of(self, kind):
        """Returns the records of one class."""
        return [record for record in self.records if isinstance(record, kind)]

    def open(self, info):
        self.info = info

    def write(self, records):
        self.records += records

    def flush(self):
        pass

    def close(self, status):
        pass
