"""`VllmEngine(llm)`, with no extension: an `LLM` with each executor, and an `AsyncLLM`. Each starts with A."""

import asyncio
import os
from unittest.mock import patch

import pytest

from checkpoint_engine import ParameterServer, VllmEngine, errors
from checkpoint_engine.engines.vllm.reload import Reload
from tests.support import trainers
from tests.support.engines import A, B, losing_one_answer
from tests.support.jobs import Job, bucket_setting, free_port
from tests.support.served import build
from tests.vllm import models, trained
from tests.vllm.kernels import release
from tests.vllm.objects import LONG, OPTIONS, alike, answer, sampling, start_llm, steps_of, with_descendants
from tests.vllm.scene import cut_short
from tests.vllm.servers import ENV


def life_of_an_llm(state, folder):
    ps, llm = state.ps, state.llm
    a, b = (models.weights(folder, seed) if state.rank == 0 else None for seed in (A, B))
    long = answer(llm, LONG)
    ps.publish("b", b, VllmEngine(llm), version="b")
    other = answer(llm, LONG)
    report = ps.publish("a", a, VllmEngine(llm), verify=True)
    assert (alike(other, long), alike(answer(llm, LONG), long)) == (False, True)  # Nothing of B's is in the cache.
    assert (llm.llm_engine.get_weight_version(), len(report.workers)) == (report.version, 2)
    assert report.delivered_bytes <= 1.04 * report.total_bytes

    with pytest.raises(errors.WorkerError, match=r"(?s)v_proj.weight' of shape.*is unchanged, and serves"):
        ps.publish("short", a and cut_short(b), VllmEngine(llm))
    engine = VllmEngine(llm)
    with losing_one_answer(engine), pytest.raises(errors.RemoteError, match="was restored to 'a', and serves"):
        ps.publish("b again", b, engine)
    assert alike(answer(llm, LONG), long)
    ps.update("a", engine)  # Until then it has missed a version, and would be refused `only=` for that reason.

    llm.sleep(level=2)
    with pytest.raises(errors.WorkerError, match="pass wake=True"):
        ps.publish("asleep", b, VllmEngine(llm))
    with pytest.raises(errors.WorkerError, match="a sleep at level 2 has discarded them"):
        ps.publish("asleep", b, VllmEngine(llm, wake=True), only=["model.norm.weight"])
    ps.publish("asleep", b, VllmEngine(llm, wake=True), keep=0)
    assert alike(answer(llm, LONG), other)
    with pytest.raises(errors.UsageError, match="cannot be called from two threads"):
        ps.publish_async("a", a, VllmEngine(llm))


def test_an_llm_with_workers_of_its_own(actors, tmp_path):
    job, folder = Job(actors, 1, env=bucket_setting(40_000), workers=[None]), models.dense(tmp_path)
    with with_descendants(*job.ranks):
        job.each(start_llm, folder, tensor_parallel_size=2, dtype="float32")
        job.each(life_of_an_llm, folder)


def test_an_llm_in_each_rank(actors, tmp_path):
    launcher = {"WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
    job, folder = Job(actors, 2, env=bucket_setting(40_000) | launcher, workers=[None] * 2), models.mixture(tmp_path)

    def start(state):
        os.environ["RANK"] = os.environ["LOCAL_RANK"] = str(state.rank)
        options = {"distributed_executor_backend": "external_launcher", "tensor_parallel_size": 2, "seed": 0}
        start_llm(state, folder, dtype="float32", **options)

    def fail_in_one_worker(state):
        before, weights = answer(state.llm), None if state.rank else models.weights(folder, A)
        state.ps.publish("before", None if state.rank else models.weights(folder, B), VllmEngine(state.llm))
        load, calls, core = Reload.load, iter(range(10_000)), state.llm.llm_engine.engine_core.engine_core

        def faulty(*args):
            assert release() < 34 or core._kv_cache_reclaimable  # On a GPU, the load may then borrow the KV cache.
            load(*args)
            if state.rank and next(calls) == 5:
                raise OSError("lost")

        with patch.object(Reload, "load", faulty), pytest.raises(errors.WorkerError) as caught:
            state.ps.publish("failing", weights, VllmEngine(state.llm))
        assert str(caught.value).count("was restored to 'before', and serves") == 2
        assert answer(state.llm) == before

        calls = iter(range(10_000))
        with patch.object(Reload, "load", faulty), pytest.raises(errors.WorkerError, match=r"(?s)lost.*stays paused"):
            state.ps.publish("failing", weights, VllmEngine(state.llm), keep=1)
        with pytest.raises(errors.WorkerError, match="an update has failed halfway"):
            answer(state.llm)
        state.ps.publish("whole", None if state.rank else models.weights(folder, B), VllmEngine(state.llm))
        assert answer(state.llm) == before

    def refuse_to_split_a_sample(state):
        engine, weights = state.llm.llm_engine, None if state.rank else models.weights(folder, A)
        engine.add_request("begun", {"prompt_token_ids": LONG}, sampling(20))
        engine.step()
        with pytest.raises(errors.RemoteError, match=r"(?s)cannot wait for them.*is unchanged, and serves"):
            state.ps.publish("early", weights, VllmEngine(state.llm))
        while engine.has_unfinished_requests():
            engine.step()
        state.ps.publish("in time", weights, VllmEngine(state.llm))

    job.each(start)
    job.each(life_of_an_llm, folder)
    job.each(fail_in_one_worker)
    job.each(refuse_to_split_a_sample)


def test_an_async_llm_with_replicas_and_an_adapter(actors, tmp_path):
    async def life():
        from vllm import AsyncEngineArgs
        from vllm.lora.request import LoRARequest
        from vllm.v1.engine.async_llm import AsyncLLM

        base, other = build("llama"), trainers.trained(build("llama"), 3)
        base.save_pretrained(tmp_path)
        replicated = {"data_parallel_size": 2, "data_parallel_rpc_port": free_port(), "enable_lora": True}
        llm = AsyncLLM.from_engine_args(AsyncEngineArgs(str(tmp_path), **OPTIONS, **replicated))
        requests, engine = map(str, range(1000)), VllmEngine(llm)

        async def ask(prompt=trained.PROMPT, tokens=2, **options):
            outputs = llm.generate({"prompt_token_ids": prompt}, sampling(tokens), next(requests), **options)
            return steps_of([output async for output in outputs][-1])

        with ParameterServer(timeout=120) as ps:
            with pytest.raises(errors.UsageError, match="would block the AsyncLLM's event loop"):
                ps.publish("other", other, engine)
            alone = await ask(tokens=100, data_parallel_rank=0)
            outputs = llm.generate({"prompt_token_ids": trained.PROMPT}, sampling(100), "long", data_parallel_rank=0)
            begun, queued, load, loop = await anext(outputs), [], engine.load, asyncio.get_running_loop()

            def ask_and_load(*args):
                queued.append(asyncio.run_coroutine_threadsafe(ask(), loop))
                with pytest.raises(TimeoutError):
                    queued[0].result(1)
                load(*args)

            with patch.object(engine, "load", ask_and_load):
                report = await asyncio.to_thread(ps.publish, "other", other, engine, version="7")
            assert trained.distance(await asyncio.wrap_future(queued[0]), other) < 0.08
            assert steps_of([begun, *[output async for output in outputs]][-1])[-1].keys() == alone[-1].keys()
            assert (len(report.workers), await llm.get_weight_version()) == (2, "7")
            for replica in range(2):
                found = await ask(data_parallel_rank=replica)
                assert trained.distance(found, other) < 0.08 < trained.distance(found, base)

            await asyncio.wrap_future(ps.publish_async("base", base, engine))
            for seed in (1, 2):
                policy = trainers.trained(trainers.adapted(build("llama"), {}), seed)
                await asyncio.wrap_future(ps.publish_async(str(seed), policy, engine, adapter="policy"))
                found = await ask(lora_request=LoRARequest("policy", 1, "checkpoint-engine:memory"))
                assert trained.distance(found, policy) < 0.08 < trained.distance(found, base)

    actor = actors.start(ENV)
    with with_descendants(actor):
        actor.run(lambda state: asyncio.run(life()))
