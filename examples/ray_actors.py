"""Trainer and engine actors on Ray, with no torchrun. Midway an engine is killed, and another takes its place.

    python examples/ray_actors.py HuggingFaceTB/SmolLM2-135M-Instruct --trainers 2 --engines 2

Each actor takes a GPU if the cluster has any. The engines read no weights, and hold requests until they are sent some.
"""

import argparse
import json
import os
import socket
import uuid

import ray
import torch
from torch.distributed.fsdp import fully_shard
from transformers import AutoModelForCausalLM
from vllm import AsyncEngineArgs, SamplingParams
from vllm.v1.engine.async_llm import AsyncLLM
from vllm.v1.executor import Executor

from checkpoint_engine import ParameterServer, VllmEngine

TEXT = list(range(10, 42))  # Token ids, which the trainers learn by heart.


@ray.remote
class Engine(AsyncLLM):
    def __init__(self, model: str, options: dict) -> None:
        config = AsyncEngineArgs(model, load_format="checkpoint_engine", **options).create_engine_config()
        super().__init__(config, Executor.get_class(config), log_stats=False)

    async def loss(self) -> float:
        sampling = SamplingParams(max_tokens=1, prompt_logprobs=0, detokenize=False)
        outputs = [output async for output in self.generate({"prompt_token_ids": TEXT}, sampling, uuid.uuid4().hex)]
        pairs = list(zip(TEXT, outputs[0].prompt_logprobs, strict=True))[1:]
        return -sum(step[token].logprob for token, step in pairs) / len(pairs)


@ray.remote
class Trainer:
    def meeting_place(self) -> tuple[str, int]:
        with socket.socket() as probe:
            probe.bind(("", 0))
            return ray.util.get_node_ip_address(), probe.getsockname()[1]

    def start(self, model: str, rank: int, world_size: int, host: str, port: int) -> None:
        os.environ["PS_SERVE_ADDRESS"] = ray.util.get_node_ip_address()  # For engines on other nodes.
        self.ps = ParameterServer(rank=rank, world_size=world_size, master_addr=host, master_port=port)
        self.ps.init_process_group()
        self.model = AutoModelForCausalLM.from_pretrained(model).to(self.ps.device_manager.device_type)
        for module in (*self.model.model.layers, self.model):
            fully_shard(module)
        self.optimizer = torch.optim.SGD(self.model.parameters(), lr=0.01)

    def publish(self, step: int, engines: list) -> tuple[str, ...]:
        """Returns the engines that were down."""
        targets = [VllmEngine(engine) for engine in engines]
        return self.ps.publish(f"step-{step}", self.model, targets, version=str(step), skip_after=0).skipped

    def train(self) -> float:
        batch = torch.tensor([TEXT], device=self.model.device)
        loss = self.model(batch, labels=batch).loss
        loss.backward()
        self.optimizer.step()
        self.optimizer.zero_grad()
        return loss.item()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", help="like Llama")
    parser.add_argument("--trainers", type=int, default=1)
    parser.add_argument("--engines", type=int, default=2, help="2 or more")
    parser.add_argument("--steps", type=int, default=4)
    parser.add_argument("--engine-options", type=json.loads, default={}, help="vLLM's engine arguments, as JSON")
    args = parser.parse_args()

    ray.init()
    resources = {"num_gpus": int("GPU" in ray.cluster_resources()), "num_cpus": 0}

    def new_engine() -> ray.actor.ActorHandle:
        return Engine.options(**resources).remote(args.model, args.engine_options)

    engines = [new_engine() for _ in range(args.engines)]
    trainers = [Trainer.options(**resources).remote() for _ in range(args.trainers)]
    place = ray.get(trainers[0].meeting_place.remote())
    ray.get([trainer.start.remote(args.model, rank, len(trainers), *place) for rank, trainer in enumerate(trainers)])

    for step in range(args.steps):
        ray.get([engine.check_health.remote() for engine in engines])  # A new one takes a while to start.
        if step == args.steps // 2:
            ray.kill(engines[0])
        skipped = ray.get([trainer.publish.remote(step, engines) for trainer in trainers])[0]
        living = [engine for engine in engines if repr(VllmEngine(engine)) not in skipped]
        served = ray.get([engine.loss.remote() for engine in living])
        trained = ray.get([trainer.train.remote() for trainer in trainers])[0]
        print(f"step {step}  trainer's loss {trained:.4f}  engines'", *(f"{loss:.4f}" for loss in served), flush=True)
        engines = living + [new_engine() for _ in skipped]


if __name__ == "__main__":
    main()
