"""A backend that keeps the records as they come."""


class Collector:
    url = "collector://run"

    def __init__(self):
        self.info, self.records = None, []

    def of(self, kind):
        return [record for record in self.records if isinstance(record, kind)]

    def open(self, info):
        self.info = info

    def write(self, records):
        self.records += records

    def flush(self):
        pass

    def close(self, status):
        pass
