"""After `publish(model)`, a real server gives the trainer's log-probabilities."""

from functools import partial

import pytest
import torch
import transformers

from checkpoint_engine import errors, model_tensors
from tests.support import tiny, trainers
from tests.support.jobs import free_port
from tests.support.served import build
from tests.support.trainers import WRAPPERS, saved
from tests.vllm.servers import DUMMY, WITH_EXTENSION, WITH_INSPECTOR
from tests.vllm.trained import SMALL, distance, publish, publish_from_two

CLOSE = 0.08  # In bfloat16, with other kernels.


def expected_answer(ps, server, model):
    """The answer from what PEFT and transformers would save. The server is left with other weights."""
    tensors = saved(model)
    publish(ps, tensors, server)
    answer = server.answer()
    assert distance(answer, model) < CLOSE
    scramble(ps, server, tensors)
    assert distance(server.answer(), model) > 3 * CLOSE
    return answer


def scramble(ps, server, tensors):
    publish(ps, {name: tensor.flip(-1) for name, tensor in tensors.items()}, server)


@pytest.fixture(scope="module")
def llama(serve, tmp_path_factory):
    tiny.write(folder := tmp_path_factory.mktemp("llama"), "llama")
    return serve(folder, (*SMALL, *DUMMY, *WITH_EXTENSION))[0]


@pytest.mark.parametrize("label", [label for label, (kind, *_) in trainers.ADAPTED.items() if kind == "llama"])
def test_adapters_are_merged(ps, two, llama, label):
    model = build(label)
    expected = expected_answer(ps, llama, model)
    publish(ps, torch.compile(model, backend="eager"), llama, strict=True)
    assert llama.answer() == expected
    scramble(ps, llama, saved(model))
    publish_from_two(two, lambda: trainers.fsdp2(build(label)), llama, strict=True, keep=0)
    assert distance(llama.answer(), model) < CLOSE


@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_wrappers(ps, two, llama, wrapper):
    expected = expected_answer(ps, llama, build("llama"))
    publish_from_two(two, lambda: WRAPPERS[wrapper](build("llama")), llama, strict=True)
    assert llama.answer() == expected


def test_a_value_head_is_refused_with_the_way_to_leave_it_out(ps, llama):
    expected, model = expected_answer(ps, llama, build("llama")), build("llama")
    model.v_head = torch.nn.Linear(128, 1)
    with pytest.raises(
        errors.WorkerError, match=r"(?s)'v_head\..*model_tensors\(model, exclude=.*is unchanged, and serves"
    ):
        publish(ps, model, llama)
    publish(ps, model_tensors(model, exclude="v_head"), llama)
    assert llama.answer() == expected


def test_an_adapter_may_part_a_tied_head_for_an_engine_that_does_not_tie_it(ps, llama):
    model = trainers.adapted(tiny.build("llama", tie_word_embeddings=True), {"modules_to_save": ["lm_head"]})
    assert not publish(ps, model, llama, strict=True).ignored


def test_mixtral_with_adapted_experts_and_what_is_saved_of_it(ps, two, serve, tmp_path):
    tiny.write(tmp_path, "mixtral")
    (server,) = serve(tmp_path, (*SMALL, *DUMMY, *WITH_EXTENSION))
    for label in ("mixtral", "experts"):
        expected = expected_answer(ps, server, model := build(label))
        publish_from_two(two, partial(lambda label: trainers.fsdp2(build(label)), label), server, strict=True)
        assert server.answer() == expected
        scramble(ps, server, saved(model))
        report = publish(ps, model, server, strict=True)
        assert server.answer() == expected
    folder = ps.save(report.name, tmp_path / "saved", extra_files=tmp_path / "config.json").result()
    fused = [f"model.layers.0.mlp.experts.{part}_proj" for part in ("gate_up", "down")]
    assert publish(ps, model, server, only=fused).delivered_bytes == 4 * 3 * 256 * 128 * 2
    server.close()
    assert serve(folder, SMALL)[0].answer() == expected
    assert distance(expected, transformers.AutoModelForCausalLM.from_pretrained(folder)) < CLOSE


def test_many_experts_reach_an_engine_before_and_after_its_restart(ps, serve, tmp_path):
    """The trainer keeps its plans and programs, while the engine comes back with another number of workers."""
    tiny.write(tmp_path, "qwen3_moe", num_experts=32)
    model, port = build("qwen3_moe", num_experts=32), free_port(2)
    for workers in ("1", "2"):
        (server,) = serve(tmp_path, (*SMALL, *DUMMY, *WITH_EXTENSION, "--tensor-parallel-size", workers), port=port)
        for keep in (0, 1):
            publish(ps, trainers.trained(model), server, strict=True, keep=keep)
            answer = server.answer()
            assert answer == expected_answer(ps, server, model)
        server.close()


@pytest.mark.parametrize(
    ("kind", "flags"), [("deepseek_v3", ()), ("idefics3", ("--limit-mm-per-prompt", '{"image": 0}'))]
)
def test_other_architectures(ps, two, serve, tmp_path, kind, flags):
    tiny.write(tmp_path, kind)
    (server,) = serve(tmp_path, (*SMALL, *DUMMY, *WITH_INSPECTOR, *flags), VLLM_MLA_DISABLE="1")
    expected = expected_answer(ps, server, model := build(kind))
    publish(ps, model, server, strict=True)
    assert server.answer() == expected
    scramble(ps, server, saved(model))
    publish_from_two(two, lambda: trainers.fsdp2(build(kind)), server, strict=True)
    assert server.answer() == expected
    server.close()
