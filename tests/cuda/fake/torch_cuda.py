"""The functions of `torch.cuda`."""

from contextlib import contextmanager
from types import SimpleNamespace

import torch

from tests.cuda.fake.driver import Stream
from tests.cuda.fake.machine import GPU_BYTES
from tests.cuda.fake.runtime import free_bytes


def install(driver):
    thread = driver.thread

    @contextmanager
    def device(which):
        before = thread.index
        driver.set_device(which)
        try:
            yield
        finally:
            thread.index = before  # This way back makes no context.

    @contextmanager
    def stream(chosen):
        before, streams = thread.index, thread.streams
        driver.set_device(chosen.index)
        thread.streams = {**streams, chosen.index: chosen}
        try:
            yield
        finally:
            thread.streams = streams
            driver.set_device(before)  # This one does.

    def mem_get_info(which=None):
        driver.contexts.add(index := driver.index_of(which))
        return free_bytes(driver, index), GPU_BYTES

    def empty_cache():
        driver.cached_bytes = 0

    vars(torch.cuda).update(
        is_available=lambda: bool(driver.uuids),
        device_count=lambda: len(driver.uuids),
        current_device=lambda: thread.index,
        get_device_properties=lambda which: SimpleNamespace(uuid=driver.uuids[driver.index_of(which)]),
        set_device=driver.set_device,
        device=device,
        Stream=lambda which=None: Stream(driver, driver.index_of(which)),
        stream=stream,
        current_stream=driver.current_stream,
        synchronize=driver.synchronize,
        mem_get_info=mem_get_info,
        empty_cache=empty_cache,
    )
