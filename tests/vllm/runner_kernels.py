"""The bookkeeping kernels of vLLM's CPU runner since 0.35, in plain torch: for greedy sampling, with no draft."""

from unittest.mock import patch

import torch


def _requests(states, starts):
    """Each request's row in the batch, its row among the runner's states, and the range of its tokens."""
    return [(row, state, *starts[row : row + 2].tolist()) for row, state in enumerate(states.tolist())]


def prepare_prefill_inputs_cpu(input_ids, following, states, starts, tokens, prompt_lengths, computed):
    for _, state, low, high in _requests(states, starts):
        if (done := int(computed[state])) < prompt_lengths[state]:
            input_ids[low:high] = tokens[state, done : done + high - low]


def prepare_pos_seq_lens_cpu(states, starts, computed, positions, lengths):
    lengths.zero_()
    for row, state, low, high in _requests(states, starts):
        positions[low:high] = computed[state] + torch.arange(high - low)
        lengths[row] = computed[state] + high - low


def combine_sampled_and_draft_tokens_cpu(input_ids, states, sampled, starts, lengths, prompt_lengths, *args):
    for row, state, _, high in _requests(states, starts):
        if lengths[row] > prompt_lengths[state]:
            input_ids[high - 1] = sampled[state]
    return starts[1 : len(states) + 1].long() - 1


def post_update_cpu(states, computed, last, counts, sampled, sampled_counts, rejected, starts, tokens, totals):
    for row, state, low, high in _requests(states, starts):
        if sampled_counts[row]:
            last[state] = tokens[state, totals[state]] = sampled[row, 0]
            totals[state] += 1
        computed[state] += high - low


def gather_block_table_cpu(tables, output, states, *args):
    output[: len(states)] = tables[states.long()]


def compute_slot_mapping_cpu(tables, slots, states, starts, positions, size, enabled, padding):
    slots.fill_(padding)
    for _, state, low, high in _requests(states, starts):
        at = positions[low:high]
        slots[low:high] = tables[state, at // size].long() * size + at % size


def gumbel_sample_cpu(logits, states, temperatures, *args):
    assert not temperatures[states.long()].any()
    return logits.argmax(-1)


def install(ops):
    """Has x86 use the runner of other CPUs, which needs no Triton."""
    from vllm.platforms.cpu import CpuPlatform

    vars(ops).update({name: kernel for name, kernel in globals().items() if name.endswith("_cpu")})
    CpuPlatform.uses_standalone_cpu_model_runner = classmethod(lambda platform: True)
    check = patch("vllm.triton_utils.HAS_TRITON", True)(CpuPlatform.check_and_update_config)
    CpuPlatform.check_and_update_config = staticmethod(check)
