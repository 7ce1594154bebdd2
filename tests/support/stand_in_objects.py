"""Stand-ins for vLLM's `LLM`, its `AsyncLLM`, and a Ray actor around either. Each has one worker, in this process."""

import asyncio
from contextlib import contextmanager
from functools import partial
from types import SimpleNamespace

from checkpoint_engine.base.threads import Background
from checkpoint_engine.engines.vllm.contract import DISPATCHER
from checkpoint_engine.transports.needs import Choice
from checkpoint_engine.update.worker.loader import Loader
from checkpoint_engine.update.worker.receiver import Receiver
from tests.support.stand_ins import description
from tests.support.tensors import fingerprints


class Llm:
    def __init__(self, plugin=True, device_id=None, **fields):
        self.plugin, self.paused, self.weights, self.calls = plugin, False, {}, []
        self.receiver, self._device_id, self._fields = Receiver(), device_id, fields

    def collective_rpc(self, method, args=()):
        return [[DISPATCHER] * self.plugin if method == "__dir__" else getattr(self, args[0])(*args[1:])]

    def checkpoint_engine_describe(self):
        return description(self.receiver.record.holding, self._device_id, **self._fields)

    def update_weights_from_ipc(self, handles):
        (address,) = handles.values()
        loader = Loader(lambda *_: Choice(), lambda bucket: self.weights.update(fingerprints(bucket.weights())), None)
        return {"version": self.receiver.receive(address, None, loader)}

    def checkpoint_engine_pause(self, mode):
        self.calls.append(f"pause {mode}")
        self.paused = True

    def checkpoint_engine_load_unpaused(self, mode, handles):
        self.calls.append(f"load unpaused {mode}")
        return self.update_weights_from_ipc(handles)

    def checkpoint_engine_drained(self):
        self.calls.append("drained")

    def reset_prefix_cache(self, **options):
        self.calls.append("reset")
        return True

    def sleep(self, level, mode):
        self.calls.append(f"sleep {level} {mode}")
        self.paused = True

    def wake_up(self, tags=None):
        self.paused = False


class AsyncLlm:
    """Waking its weights lasts until `woken` is set."""

    def __init__(self, replicas=1, **fields):
        self.llm, self.woken = Llm(**fields), asyncio.Event()
        self.vllm_config = SimpleNamespace(parallel_config=SimpleNamespace(data_parallel_size=replicas))

    async def collective_rpc(self, **arguments):
        return await asyncio.to_thread(self.llm.collective_rpc, **arguments)

    async def reset_prefix_cache(self, **options):
        return self.llm.reset_prefix_cache()

    async def pause_generation(self, mode, clear_cache=True):
        self.llm.calls.append(f"pause_generation {mode}")
        self.llm.paused = True

    async def resume_generation(self):
        self.llm.paused = False

    async def sleep(self, level, mode):
        self.llm.sleep(level, mode)

    async def wake_up(self, tags=None):
        if tags == ["weights"]:
            await self.woken.wait()
        self.llm.wake_up(tags)


class Actor:
    """A handle, whose every call runs on a thread of its own."""

    _actor_id = b"1"

    def __init__(self, instance):
        self._instance = instance

    def __getattr__(self, name):
        instance = self._instance
        method = (lambda work, *args: work(instance, *args)) if name == "__ray_call__" else getattr(instance, name)

        def run(*args, **options):
            result = method(*args, **options)
            return asyncio.run(result) if asyncio.iscoroutine(result) else result

        def remote(*args, **options):
            task = Background("task", partial(run, *args, **options))
            return SimpleNamespace(future=lambda: task.future)

        return SimpleNamespace(remote=remote)


@contextmanager
def event_loop():
    """One that runs on a thread. Yields a function that awaits a coroutine there."""
    loop = asyncio.new_event_loop()
    thread = Background("loop", loop.run_forever)
    try:
        yield lambda coroutine: asyncio.run_coroutine_threadsafe(coroutine, loop).result(30)
    finally:
        loop.call_soon_threadsafe(loop.stop)
        thread.join()
        loop.close()
