"""Ranks on gloo, forked from this process so that the long imports are made once."""

import multiprocessing
import os
import tempfile
import traceback
from datetime import timedelta
from multiprocessing.connection import wait

import cloudpickle
import torch.distributed as dist


class Ranks:
    """If a function fails on one rank, all are ended, and the next call starts new ones."""

    def __init__(self, size):
        self.size, self._processes, self._pipes = size, [], []
        self._folder = None

    def each(self, function, *args, **kwargs):
        """Run on all ranks at once, and return their results."""
        if not self._processes:
            self._start()
        results = {}
        try:
            for pipe in self._pipes:
                pipe.send_bytes(cloudpickle.dumps((function, args, kwargs)))
            while waiting := [pipe for pipe in self._pipes if pipe not in results]:
                for pipe in wait(waiting):
                    results[pipe], failure = cloudpickle.loads(pipe.recv_bytes())
                    assert failure is None, f"rank {self._pipes.index(pipe)} failed:\n{failure}"
        except BaseException:
            self.close()
            raise
        return [results[pipe] for pipe in self._pipes]

    def _start(self):
        self._folder = tempfile.TemporaryDirectory()
        for rank in range(self.size):
            ours, theirs = multiprocessing.Pipe()
            self._pipes.append(ours)
            self._processes.append(multiprocessing.get_context("fork").Process(target=self._serve, args=(rank, theirs)))
            self._processes[-1].start()
            theirs.close()

    def _serve(self, rank, pipe):
        for parents in self._pipes:
            parents.close()  # The rank then ends with its parent.
        os.environ["GLOO_SOCKET_IFNAME"] = "lo"
        dist.init_process_group("gloo", f"file://{self._folder.name}/store", timedelta(seconds=120), self.size, rank)
        while True:
            function, args, kwargs = cloudpickle.loads(pipe.recv_bytes())
            try:
                pipe.send_bytes(cloudpickle.dumps((function(*args, **kwargs), None)))
            except BaseException:
                pipe.send_bytes(cloudpickle.dumps((None, traceback.format_exc())))

    def close(self):
        for process in self._processes:
            process.kill()
        for process, pipe in zip(self._processes, self._pipes, strict=True):
            process.join()
            pipe.close()
        self._processes, self._pipes = [], []
        if self._folder:
            self._folder.cleanup()
