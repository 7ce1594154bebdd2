"""`publish(..., adapter=name)`, judged by the trainer's model and by the same adapter loaded from files."""

import json
from contextlib import closing, contextmanager
from itertools import count
from unittest.mock import patch

import pytest

from checkpoint_engine import SglangEngine
from checkpoint_engine.errors import CheckpointEngineError
from tests.sglang.adapters import CLOSE, FILED, LORA, answer, answers_as, distance, generate, policy
from tests.sglang.scene import _CHANGES
from tests.sglang.servers import AUTHORISED, PROMPT, Server
from tests.support.served import build, on_a_head, other_size

_steps = count()


@contextmanager
def serving(launcher, folder, *flags, kind="llama"):
    build(kind, **_CHANGES.get(kind, {})).save_pretrained(folder / "model")
    with closing(Server(launcher, folder, folder / "model", *LORA, *flags)) as server:
        yield server.wait()


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("adapter")
    policy(9, **FILED).save_pretrained(folder)
    return str(folder / "a0")


@pytest.fixture(scope="module")
def server(launcher, tmp_path_factory, files):
    """The base model and one adapter fill its memory pool."""
    flags = "--tp-size", "2", "--max-device-loras", "2", "--max-host-loras", "2", "--lora-paths", f"filed={files}"
    with serving(launcher, tmp_path_factory.mktemp("llama"), *flags) as server:
        yield server


def publish(ps, server, model, adapter="policy"):
    return ps.publish(f"step-{next(_steps)}", model, server.engine, adapter=adapter)


def listed(server):
    return {model["id"] for model in server.http.get("/v1/models").json()["data"] if model["parent"]}


def is_unknown(server, adapter):
    return "never been loaded" in server.http.post("/generate", json=generate(server, adapter)).text


def control(server, route, **body):
    response = server.http.post(route, json=body, headers=AUTHORISED)
    assert response.is_success, response.text


def test_it_answers_as_its_files_do_and_the_others_stay(ps, server):
    filed, base = answer(server, "filed"), answer(server, None)
    publish(ps, server, policy(9, **FILED))
    assert "policy" in listed(server)
    assert (answer(server, "policy"), answer(server, "filed"), answer(server, None)) == (filed, filed, base)
    assert filed != base


@pytest.mark.parametrize(
    "options",
    [
        {"target_modules": ["k_proj", "up_proj", "embed_tokens", "lm_head"]},  # SGLang would skip two of these.
        {"use_rslora": True, "rank_pattern": {"v_proj": 2}},
    ],
)
def test_publishing_again_leaves_no_stale_copy(ps, server, options):
    for seed in (2, 3):
        publish(ps, server, policy(seed, **options))
        assert answers_as(server, policy(seed, **options))
        assert not answers_as(server, policy(seed + 1, **options))


def test_a_request_in_flight_goes_on_with_the_new_adapter(ps, server):
    old, new = policy(2), policy(3)
    publish(ps, server, old)
    request = generate(server, "policy", tokens=150, stream=True)
    with server.http.stream("POST", "/generate", json=request) as response:
        events = (line.removeprefix("data: ") for line in response.iter_lines() if line.startswith("data: {"))
        next(events)
        control(server, "/pause_generation", mode="in_place")  # So it cannot end before the update.
        publish(ps, server, new)
        control(server, "/continue_generation")
        meta = json.loads([*events][-1])["meta_info"]
    tokens, steps = [token for _, token, _ in meta["output_token_logprobs"]], meta["output_top_logprobs"]
    assert len(tokens) == 150
    assert distance(steps[0], old) < CLOSE
    assert distance(steps[-1], new, PROMPT + tokens[:-1]) < CLOSE < distance(steps[-1], old, PROMPT + tokens[:-1])


def test_it_outlasts_an_eviction_but_not_an_unloading(ps, server, files):
    filed = answer(server, "filed")
    publish(ps, server, policy(4), "filed")
    for name in ("first", "second"):
        control(server, "/load_lora_adapter", lora_name=name, lora_path=files)
    assert listed(server) == {"first", "second"}
    assert answers_as(server, policy(4), "filed")
    control(server, "/unload_lora_adapter", lora_name="filed")
    assert is_unknown(server, "filed")
    control(server, "/load_lora_adapter", lora_name="filed", lora_path=files)
    assert answer(server, "filed") == filed


@pytest.mark.parametrize("name", ["policy", "filed", "new"])
def test_a_failure_after_the_workers_have_it_is_undone(ps, server, name):
    def state():
        return answer(server, "policy"), answer(server, "filed"), server.version, listed(server)

    def serve_and_fail(*arguments, serve=SglangEngine.serve_adapter):
        serve(*arguments)
        raise OSError("lost")

    publish(ps, server, policy())
    before, outcome = state(), f"was restored to what it had as '{name}', and serves"
    with (
        patch.object(SglangEngine, "serve_adapter", serve_and_fail),
        pytest.raises(CheckpointEngineError, match=outcome),
    ):
        publish(ps, server, policy(5), name)
    assert state() == before
    assert is_unknown(server, "new")


@contextmanager
def refused_before_the_pause(reason):
    with patch.object(SglangEngine, "pause") as pause, pytest.raises(CheckpointEngineError, match=reason):
        yield
    pause.assert_not_called()


@pytest.mark.parametrize(
    ("make", "reason"),
    [
        (lambda: policy(r=16), "--max-lora-rank is 8: start the engine with a larger one"),
        (other_size, "v_proj' is for a layer of another size"),
        (on_a_head, "applies no adapter to 'v_head': start it with --lora-target-modules"),
    ],
)
def test_what_it_would_not_apply_is_refused(ps, server, make, reason):
    with refused_before_the_pause(reason):
        publish(ps, server, make())


def test_it_needs_a_real_base_and_outlasts_an_update_of_that(ps, server):
    publish(ps, server, policy())
    before = answer(server, "policy"), answer(server, None)
    control(server, "/weights_checker", action="reset_tensors")
    with refused_before_the_pause("without real weights.*First publish the base"):
        publish(ps, server, policy(2))
    assert ps.publish("base", build("llama"), server.engine).missing == ()
    assert (answer(server, "policy"), answer(server, None)) == before


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("kind", "flags", "targets"),
    [
        ("llama", ("--pp-size", "2"), ["q_proj", "down_proj", "embed_tokens", "lm_head"]),
        ("llama", ("--dp-size", "2"), ["q_proj"]),
        ("llama", ("--tokenizer-worker-num", "2"), ["q_proj"]),
        ("phi3", ("--tp-size", "2"), ["qkv_proj", "gate_up_proj"]),
        # With "all", SGLang would run its GPU kernel for `kv_b_proj`.
        (
            "deepseek_v3",
            ("--lora-target-modules", "q_a_proj", "q_b_proj", "o_proj"),
            ["kv_a_proj_with_mqa", "q_b_proj", "o_proj"],
        ),
    ],
    ids=["pipeline stages", "replicas", "tokenizer managers", "fused in the files", "latent attention"],
)
def test_other_engines(launcher, tmp_path, ps, kind, flags, targets):
    with serving(launcher, tmp_path, *flags, kind=kind) as server:
        for seed in (2, 3):
            model = policy(seed, kind, target_modules=targets)
            publish(ps, server, model)
            assert all(answers_as(server, model) for _ in range(4))
        assert not answers_as(server, model, None)
        unloading = server.http.post("/unload_lora_adapter", json={"lora_name": "policy"}, headers=AUTHORISED)
        if "--tokenizer-worker-num" in flags:
            assert "the other tokenizer workers may be using it" in unloading.text
            assert answers_as(server, model)
        else:
            assert (unloading.is_success, is_unknown(server, "policy")) == (True, True)
