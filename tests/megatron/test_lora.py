"""The bridge's LoRA, merged on the shards."""

import pytest
import torch
from megatron.bridge.peft.dora import DoRA
from megatron.bridge.peft.lora import LoRA
from megatron.bridge.peft.lora_layers import LoRALinear
from megatron.bridge.peft.utils import GroupedExpertLinearAdapter, ParallelLinearAdapter

from checkpoint_engine import errors, model_tensors
from tests.megatron import models
from tests.megatron.checks import assert_publishes, collectives, published
from tests.megatron.fused import as_transformer_engine

LINEAR = ["linear_qkv", "linear_proj", "linear_fc1", "linear_fc2"]


def train(chunks):
    """Replicas get equal factors. Their products are exact in float32, so the order of a sum does not matter."""
    groups = chunks[0].module.pg_collection
    for number, (name, parameter) in enumerate(chunks[0].named_parameters()):
        if ".adapter." in name:
            shard = 2 * groups.ep.rank() + groups.expt_tp.rank() if ".experts." in name else groups.tp.rank()
            torch.manual_seed(4 * number + shard)
            parameter.data.copy_(torch.randint(-8, 8, parameter.shape) / 64)


def check_merged(bridge, chunks, base):
    train(chunks)
    reference = models.exported(bridge, chunks)
    changed = {name for name in base if not torch.equal(base[name], reference[name])}
    assert changed >= {name for name in base if ".experts." in name}
    with collectives() as made:
        assert_publishes(model_tensors(chunks, convert=bridge), reference)
    assert sum(made) <= 1


def test_it_equals_the_bridges_merge_unless_it_is_disabled(four, files):
    def check(folder):
        bridge, chunks = models.load(folder, tp=2, pp=2)
        base = models.exported(bridge, chunks)
        assert_publishes(model_tensors(chunks, convert=bridge), base)
        (lora := LoRA(target_modules=[*LINEAR, "router"], dim=4, alpha=6))(chunks)
        check_merged(bridge, chunks, base)
        with lora.disable_adapter(chunks):
            assert_publishes(model_tensors(chunks, convert=bridge), base)
        list(tensors := model_tensors(chunks, convert=bridge))
        assert "q_proj.weight" in tensors.mark.merged

    four.each(check, files("qwen3_moe"))


@pytest.mark.parametrize("shared", [True, False], ids=["one adapter for all", "one for each"])
def test_grouped_experts(four, files, shared):
    """The bridge adapts only Transformer Engine's own grouped layers, so these are given its adapters here."""

    def check(folder):
        bridge, chunks = models.load(folder, tp=2, pp=2, ep=2, prepare=[as_transformer_engine])
        base = models.exported(bridge, chunks)
        for path, experts in [pair for pair in chunks[0].named_modules() if pair[0].endswith(".experts")]:
            for name, by_rows, sizes in (("linear_fc1", False, (64, 64)), ("linear_fc2", True, (32, 64))):
                options = {"base_linear_name": f"{path}.{name}", "activation": "identity", "alpha": 6}
                options |= {"input_is_parallel": by_rows, "model_parallel_config": experts.config}
                options |= {"is_expert": True} if shared else {"num_local_experts": 2, "params_device": "cpu"}
                adapter = (ParallelLinearAdapter if shared else GroupedExpertLinearAdapter)(*sizes, 4, **options)
                setattr(experts, name, LoRALinear(getattr(experts, name), adapter))
        check_merged(bridge, chunks, base)

    four.each(check, files("qwen3_moe"))


def test_on_divided_experts_it_is_what_the_forward_pass_uses(four, files):
    """The bridge's export is no reference here. It mixes up the factors of ungrouped experts, and their gates' rows."""

    def check(folder):
        bridge, chunks = models.load(folder, tp=2, ep=2, etp=2)
        LoRA(target_modules=["linear_fc1"], dim=4, alpha=24)(chunks)
        train(chunks)
        pieces = [(name, piece.region, piece.tensor.clone()) for name, piece in model_tensors(chunks, convert=bridge)]
        for layer in (module for module in chunks[0].modules() if isinstance(module, LoRALinear)):
            with torch.no_grad():
                layer.to_wrap.weight.copy_(layer(torch.eye(64, dtype=torch.bfloat16))[0].T)
            layer.adapter.linear_out.weight.data.zero_()
        reference = models.exported(bridge, chunks)
        for name, region, tensor in pieces:
            torch.testing.assert_close(tensor, reference[name][region.slices], atol=0.01, rtol=0)

    four.each(check, files("qwen3_moe"))


def test_other_adapters_are_refused(four, files):
    def check(folder, tied):
        bridge, chunks = models.load(folder, tp=2, pp=2)
        DoRA(target_modules=["linear_qkv"], dim=4)(chunks)
        with pytest.raises(errors.SourceError, match=r"DoRALinear.*only plain LoRA"):
            published(model_tensors(chunks, convert=bridge))

        bridge, chunks = models.load(tied, tp=2)
        LoRA(target_modules=["output_layer"], dim=4)(chunks)
        with pytest.raises(errors.SourceError, match="'output_layer' has an adapter, but the checkpoint has no weight"):
            published(model_tensors(chunks, convert=bridge))

    four.each(check, files("llama"), files("qwen3", tie_word_embeddings=True))
