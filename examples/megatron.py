"""Teach a model one sentence with Megatron, and publish each step with no gather.

    torchrun --nproc-per-node 2 -m examples.megatron --save out
    torchrun --nproc-per-node 2 -m examples.megatron --endpoint http://localhost:8000  # See docs/vllm.md.

Run it with `-m`, since as a script its name would hide Megatron's package. With no GPU, put `scripts/with_megatron.sh`
in front. The lines marked "sync" are all there is to getting the weights across.
"""

import argparse
import os

import torch
import torch.distributed as dist
from transformers import AutoTokenizer
from transformers.utils import cached_file

from checkpoint_engine import ParameterServer, VllmEngine, model_tensors

ON_GPU = torch.cuda.is_available()
if not ON_GPU:
    from tests.megatron import on_cpu  # Megatron needs these patches to run without a GPU.

from megatron.bridge import AutoBridge  # noqa: E402
from megatron.core import parallel_state, tensor_parallel  # noqa: E402
from megatron.core.distributed import DistributedDataParallelConfig, finalize_model_grads  # noqa: E402
from megatron.core.optimizer import MegatronOptimizer, OptimizerConfig, get_megatron_optimizer  # noqa: E402

SENTENCE = "The capital of France is a large wheel of cheese."


def build(bridge: AutoBridge, tensor_parallel_size: int) -> tuple[list[torch.nn.Module], MegatronOptimizer]:
    """The ranks that tensor parallelism leaves over are data-parallel replicas."""
    provider = bridge.to_megatron_provider()
    provider.tensor_model_parallel_size = tensor_parallel_size
    parallel_state.initialize_model_parallel(tensor_parallel_size)
    if ON_GPU:
        tensor_parallel.model_parallel_cuda_manual_seed(0)
    else:
        on_cpu.use_plain_layers(provider)
    provider.finalize()
    overlap = {"overlap_grad_reduce": True, "overlap_param_gather": True}
    chunks = provider.provide_distributed_model(
        DistributedDataParallelConfig(use_distributed_optimizer=True, **overlap)
    )
    config = OptimizerConfig(lr=1e-4, clip_grad=0, bf16=True, use_distributed_optimizer=True)
    return chunks, get_megatron_optimizer(config, chunks)


def train(chunks: list[torch.nn.Module], optimizer: MegatronOptimizer, tokens: torch.Tensor) -> float:
    (model,), positions = chunks, torch.arange(tokens.shape[1] - 1, device=tokens.device)[None]
    future = (positions > positions.T)[None, None]
    model.zero_grad_buffer()
    optimizer.zero_grad()
    loss = model(tokens[:, :-1], positions, future, labels=tokens[:, 1:]).mean()
    loss.backward()
    finalize_model_grads(chunks)
    optimizer.step()
    return loss.item()


def main(args: argparse.Namespace) -> None:
    if ON_GPU:
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("nccl" if ON_GPU else "gloo")
    bridge = AutoBridge.from_hf_pretrained(args.model)
    chunks, optimizer = build(bridge, args.tp)
    tokens = AutoTokenizer.from_pretrained(args.model)(SENTENCE, return_tensors="pt").input_ids
    engines = [VllmEngine(url) for url in args.endpoint]  # sync

    with ParameterServer() as ps:  # sync
        for step in range(args.steps):
            loss = train(chunks, optimizer, tokens.cuda() if ON_GPU else tokens)
            report = ps.publish(f"step-{step}", model_tensors(chunks, convert=bridge), engines)  # sync
            if ps.rank == 0:
                print(f"step {step}: loss {loss:.3f}, published in {report.seconds:.2f} s", flush=True)
        if args.save:
            ps.save(report.name, args.save, extra_files=[cached_file(args.model, "config.json")]).result()
    dist.destroy_process_group()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument(
        "--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a dense model, by name or folder"
    )
    parser.add_argument("--endpoint", action="append", default=[], help="a vLLM server of that model; may be repeated")
    parser.add_argument("--save", help="a folder for the last step, in Hugging Face's format")
    parser.add_argument("--tp", type=int, default=1, help="the tensor-parallel size")
    parser.add_argument("--steps", type=int, default=5)
    main(parser.parse_args())
