"""`VllmEngine(obj)` over stand-ins: what it refuses, and engines that die or do not answer."""

import asyncio
import threading

import pytest

from checkpoint_engine import VllmEngine, errors
from checkpoint_engine.integrations import require_release
from tests.support.stand_in_objects import Actor, AsyncLlm, Llm, event_loop
from tests.support.tensors import fingerprints, model


async def engine_of(llm, **options):
    return VllmEngine(llm, **options)


NEWER = {"release": "9.9.0", "pauses_in_core": False}


@pytest.mark.parametrize(
    ("wrap", "fields", "calls"),
    [
        (lambda llm: llm, {}, ["pause wait"]),
        (lambda llm: llm, NEWER, ["sleep 0 keep", "reset"]),
        (lambda llm: llm, NEWER | {"steps_on_demand": False}, ["sleep 0 wait", "drained", "reset"]),
        (Actor, {}, ["load unpaused wait"]),
        (Actor, NEWER, ["reset"]),
    ],
)
def test_an_llm_is_paused_unless_it_is_an_actor(ps, wrap, fields, calls):
    llm = Llm(**fields)
    ps.publish("a", model(), VllmEngine(wrap(llm)), version="7")
    assert (llm.weights, llm.receiver.record.label) == (fingerprints(model()), "7")
    assert (llm.calls, llm.paused) == (calls, False)


@pytest.mark.parametrize(
    ("options", "phrase"),
    [
        ({"plugin": False}, "lack this package's plug-in"),
        ({"release": "0.22.1"}, "an update needs 0.23 or later"),
        ({"multimodal": True, **NEWER}, "lacks the method reset_encoder_cache"),
        ({"stale_connectors": ["ExampleConnector"]}, "connector ExampleConnector cannot be reset"),
    ],
)
def test_what_cannot_be_updated_is_refused_untouched(ps, options, phrase):
    llm = Llm(**options)
    with pytest.raises(errors.RemoteError, match=phrase):
        ps.publish("a", model(), VllmEngine(llm))
    assert (llm.weights, llm.calls) == ({}, [])


@pytest.mark.parametrize(
    ("fields", "calls"), [({}, ["pause wait"]), (NEWER, ["sleep 0 wait", "drained", "pause_generation keep", "reset"])]
)
def test_an_async_llm_is_never_given_a_pause_that_rejects_new_requests(ps, fields, calls):
    llm = AsyncLlm(**fields)
    with event_loop() as run:
        ps.publish("a", model(), run(engine_of(llm)))
    assert (llm.llm.calls, llm.llm.paused, llm.llm.weights) == (calls, False, fingerprints(model()))


@pytest.mark.parametrize("wrap", [lambda llm: llm, Actor])
def test_requests_that_a_newer_release_cannot_wait_for_get_no_second_version(ps, wrap):
    llm = Llm(**NEWER)
    llm.get_num_unfinished_requests = lambda: 1
    with pytest.raises(errors.RemoteError, match=r"(?s)cannot wait for them.*is unchanged, and serves"):
        ps.publish("a", model(), VllmEngine(wrap(llm)))
    assert (llm.weights, llm.paused) == ({}, False)
    ps.publish("a", model(), VllmEngine(wrap(llm), pause="keep"))
    assert llm.weights == fingerprints(model())


def test_an_async_actor_must_be_able_to_pause(ps):
    class Rollout:
        collective_rpc = AsyncLlm.collective_rpc

    with pytest.raises(errors.RemoteError, match="lacks the method pause_generation"):
        ps.publish("a", model(), VllmEngine(Actor(Rollout())))


def test_wrong_arguments_and_threads_are_refused(ps):
    async def publish():
        ps.publish("a", model(), VllmEngine(AsyncLlm()))

    for wrong, phrase in [
        (lambda: VllmEngine(Llm(), uds="/socket"), "given by its URL"),
        (lambda: VllmEngine(Llm(), pause="later"), "pause must be"),
        (lambda: VllmEngine(object()), "an engine's URL is like"),
        (lambda: VllmEngine(AsyncLlm()), "within the event loop"),
        (lambda: ps.publish_async("a", model(), VllmEngine(Llm())), "from two threads"),
        (lambda: asyncio.run(publish()), "would block the AsyncLLM's event loop"),
    ]:
        with pytest.raises(errors.UsageError, match=phrase):
            wrong()


def test_replicas_are_counted_in_an_actor_that_holds_an_async_llm():
    """Only the first replica's answers come back, so the others would keep their weights in silence."""

    class Rollout(AsyncLlm):
        def __init__(self):
            self.engine = AsyncLlm(replicas=3)
            self.llm = self.engine.llm

    assert [VllmEngine(Actor(held)).status(30).workers for held in (Rollout(), AsyncLlm(2), Llm())] == [3, 2, 1]


def test_a_pause_that_timed_out_does_not_come_after_the_resume(ps):
    async def let_it_go_on():
        llm.woken.set()
        await asyncio.gather(*asyncio.all_tasks() - {asyncio.current_task()}, return_exceptions=True)

    llm = AsyncLlm()
    with event_loop() as run:
        engine = run(engine_of(llm, wake=True))
        with pytest.raises(errors.RemoteError, match="is unchanged, and serves"):
            ps.publish("a", model(), engine, timeout=1)
        run(let_it_go_on())
        assert (llm.llm.paused, llm.llm.weights) == (False, {})
        ps.publish("a", model(), engine)
        assert (llm.llm.paused, llm.llm.weights) == (False, fingerprints(model()))


@pytest.mark.parametrize("wrap", [lambda llm: llm, Actor])
def test_an_engine_that_does_not_answer_times_out(ps, wrap):
    llm, over = Llm(), threading.Event()
    llm.checkpoint_engine_describe = over.wait
    try:
        with pytest.raises(errors.PeerTimeoutError, match=r"was not up within 0\.5 s"):
            ps.publish("a", model(), VllmEngine(wrap(llm)), timeout=0.5)
    finally:
        over.set()


@pytest.mark.parametrize("name", ["EngineDeadError", "RayActorError"])
def test_a_dead_engine_is_skipped(ps, name):
    def die():
        raise type("Died", (type(name, (Exception,), {}),), {})

    dead, living = Llm(), Llm()
    dead.checkpoint_engine_describe = die
    engines = [VllmEngine(dead), VllmEngine(living)]
    assert ps.publish("a", model(), engines, skip_after=0).skipped == (repr(engines[0]),)
    assert living.weights == fingerprints(model())


def test_a_frameworks_release_must_be_one_of_its_extra():
    require_release("trl", "1.20.1")
    require_release("verl", "0.9.2.dev")
    for framework, release in [("trl", "1.19.0"), ("trl", "1.21.0.dev0"), ("verl", "0.9.0"), ("verl", "0.10.0")]:
        with pytest.raises(errors.UsageError, match=f"supports {framework}.*, but this is {framework} {release}"):
            require_release(framework, release)
