"""What trainers do to their chunks between steps, and the other calls that take them."""

import gc
import logging
import weakref
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import transformers
from megatron.bridge.models.conversion.param_mapping import RowParallelMapping
from megatron.core import parallel_state
from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer

from checkpoint_engine import errors, model_tensors
from tests.megatron import models
from tests.megatron.checks import assert_publishes, collectives, next_name, published, server, worker
from tests.support.jobs import delivered
from tests.support.tensors import fingerprints

HEAD = "lm_head.weight"
OVERLAPPED = {"use_distributed_optimizer": True, "overlap_param_gather": True, "overlap_grad_reduce": True}


def test_with_overlap_param_gather_the_parameters_after_the_step_are_sent(four, files):
    def check(folder):
        bridge, (chunk,) = models.load(folder, tp=2, ep=2, ddp=OVERLAPPED)
        config = OptimizerConfig(lr=0.1, clip_grad=0, bf16=True, use_distributed_optimizer=True)
        optimizer = get_megatron_optimizer(config, [chunk], use_gloo_process_groups=False)
        for parameter in chunk.parameters():
            parameter.main_grad.fill_(1)
        optimizer.step()
        stale = fingerprints(models.exported(bridge, [chunk]))
        got = published(model_tensors([chunk], convert=bridge))
        assert not any(group.param_gather_dispatched for group in chunk.bucket_groups)
        chunk.start_param_sync(force_sync=True)
        assert got == fingerprints(models.exported(bridge, [chunk])) != stale

    four.each(check, files("qwen3_moe"))


def test_every_call_takes_the_chunks(four, files, tmp_path):
    def check(folder):
        bridge, chunks = models.load(folder, tp=2, ddp={})
        reference, ps = models.exported(bridge, chunks), server()
        assert_publishes(model_tensors(chunks, convert=bridge), {HEAD: reference[HEAD]}, only=[HEAD])
        assert_publishes(model_tensors(chunks[0], convert=bridge), reference, keep=0)
        ps.publish_async(next_name(), model_tensors(chunks, convert=bridge), worker(got := {})).result()
        assert got == fingerprints(reference)
        ps.register_checkpoint(name := next_name(), named_tensors=model_tensors(chunks, convert=bridge))
        ps.gather_metas(name)
        assert delivered(ps, name) == fingerprints(reference)
        ps.save(name, tmp_path / "saved", extra_files=[f"{folder}/config.json"]).result()

    four.each(check, folder := files("llama"))
    saved, original = map(transformers.AutoModelForCausalLM.from_pretrained, (tmp_path / "saved", folder))
    assert fingerprints(saved.state_dict()) == fingerprints(original.state_dict())


def test_replicas_share_the_work_and_are_compared(four, files):
    def check(folder):
        bridge, chunks = models.load(folder, tp=2)
        ps, names = server(), (next_name(), next_name())
        report = ps.publish(names[0], model_tensors(chunks, convert=bridge), worker({}))
        ps.register_checkpoint(names[1], named_tensors=model_tensors(chunks, convert=bridge))
        ps.gather_metas(names[1])
        for name in names:
            assert 0.2 < ps._runtime.registry.find(name).checkpoint.nbytes / report.total_bytes < 0.3
        for parameter in chunks[0].parameters() if dist.get_rank() == 3 else ():
            parameter.data += 1
        with pytest.raises(errors.SourceError, match="the replicas differ: rank 3"):
            published(model_tensors(chunks, convert=bridge))

    four.each(check, files("llama"))


def test_one_rank_may_change_its_chunks_alone(four, files):
    def check(folder):
        bridge, chunks = models.load(folder, pp=4, settings={"should_pad_vocab": False})
        reference, is_last = models.exported(bridge, chunks), dist.get_rank() == 3
        assert_publishes(model_tensors(chunks, convert=bridge), reference)
        model, reference[HEAD] = chunks[0].module, reference[HEAD].float()
        if is_last:  # Only this rank traces again, so that must need no other.
            replaced = weakref.ref(model.output_layer.weight.untyped_storage())
            model.output_layer.weight = torch.nn.Parameter(reference[HEAD].clone())
            gc.collect()
            assert replaced() is None
        assert_publishes(model_tensors(chunks, convert=bridge), reference)

        if is_last:
            model.value_head = torch.nn.Linear(64, 1)
        with pytest.raises(errors.SourceError, match=r"(?s)exclude=.*value_head\.weight"):
            published(model_tensors(chunks, convert=bridge))
        assert_publishes(model_tensors(chunks, convert=bridge, exclude="value_head"), reference)

        if is_last:
            model.output_layer.weight.untyped_storage().resize_(0)
        with pytest.raises(errors.SourceError, match=r"output_layer\.weight' has no data.*offloaded"):
            published(model_tensors(chunks, convert=bridge, exclude="value_head"))
        gone = weakref.ref(model)
        del chunks, model
        return gone

    def check_and_forget(folder):
        gone = check(folder)
        gc.collect()
        assert gone() is None

    four.each(check_and_forget, files("llama"))


def test_a_rule_that_no_view_gives_is_gathered_alone_and_logged_once(four, files):
    def check(folder):
        bridge, chunks = models.load(folder, tp=2, pp=2)
        plain, logger = RowParallelMapping.megatron_to_hf, logging.getLogger("checkpoint_engine.models.conversions")

        def centred(*args):
            return {n: t - t.mean() if ".3.mlp." in n else t for n, t in plain(*args).items()}

        with mock.patch.object(RowParallelMapping, "megatron_to_hf", centred), mock.patch.object(logger, "warning"):
            reference = models.exported(bridge, chunks)
            for _ in range(2):
                with collectives() as made:
                    assert_publishes(model_tensors(chunks, convert=bridge), reference)
                assert sum(made) == parallel_state.get_pipeline_model_parallel_rank()
            return [call.args[1] for call in logger.warning.call_args_list]

    assert four.each(check, files("llama")) == [[], [], *[["model.layers.3.mlp.down_proj.weight"]] * 2]


def test_wrong_calls_are_refused_before_any_collective(four, files):
    def check(folder):
        bridge, chunks = models.load(folder, tp=2, ddp=OVERLAPPED)
        with collectives() as made:
            for call in (published, model_tensors, lambda given: model_tensors(given, convert=dict)):
                with pytest.raises(errors.UsageError, match=r"model_tensors\(chunks, convert=bridge\)"):
                    call(chunks)
            with pytest.raises(errors.UsageError, match="not a Linear"):
                model_tensors(torch.nn.Linear(1, 1), convert=bridge)
            with pytest.raises(errors.UsageError, match="over 4 ranks, which must all pass it alike, but 3 do"):
                published(model_tensors(chunks, convert=bridge) if dist.get_rank() else None)
            with pytest.raises(errors.UsageError, match=r"model_tensors\(chunks, convert=bridge\)"):
                server().register_checkpoint(next_name(), named_tensors=chunks)
        assert not made

    four.each(check, files("llama"))
