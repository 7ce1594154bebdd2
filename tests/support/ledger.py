"""Counts a process's successful calls to CuPy's runtime."""

from collections import Counter

_UNDONE_BY = {"malloc": "free", "ipcOpenMemHandle": "ipcCloseMemHandle", "hostRegister": "hostUnregister"}


class Ledger:
    def __init__(self, runtime):
        self.calls = Counter()
        for name in (*_UNDONE_BY, *_UNDONE_BY.values()):
            setattr(runtime, name, self._counting(name, getattr(runtime, name)))

    def _counting(self, name, function):
        def call(*args):
            result = function(*args)
            self.calls[name] += 1
            return result

        return call

    def held(self, name):
        return self.calls[name] - self.calls[_UNDONE_BY[name]]

    def left_open(self):
        return {name: self.held(name) for name in _UNDONE_BY if self.held(name)}
