"""Trainer ranks feed sidecar ranks, which sit on the engine's devices. The engine serves while they train.

    CUDA_VISIBLE_DEVICES=2,3 VLLM_SERVER_DEV_MODE=1 vllm serve MODEL -tp 2 --load-format dummy \
        --gpu-memory-utilization 0.85 --worker-extension-cls checkpoint_engine.worker.VllmColocateWorkerExtension
    torchrun --nproc-per-node 4 examples/sidecar.py MODEL --trainers 2
"""

import argparse

import torch

from checkpoint_engine import ParameterServer, VllmEngine


def train(ps: ParameterServer, args: argparse.Namespace) -> None:
    from transformers import AutoModelForCausalLM

    device = ps.device_manager.device_type
    model = AutoModelForCausalLM.from_pretrained(args.model).to(device)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    # All trainers see the same batch, which stands in for averaging their gradients.
    batch = torch.arange(32, device=device).view(2, 16)
    for step in range(args.steps):
        model(batch, labels=batch).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        share = list(model.named_parameters())[ps.rank :: args.trainers]
        report = ps.publish(f"step-{step}", share, [])  # Weights to give, and no engine.
        if ps.rank == 0:
            print(report)
    if args.save and ps.rank == 0:
        model.save_pretrained(args.save)


def serve(ps: ParameterServer, args: argparse.Namespace) -> None:
    engine = VllmEngine(args.url)
    for step in range(args.steps):
        ps.publish(f"step-{step}", None, engine)  # An engine, and no weights. `timeout` must cover a training step.


def main() -> None:
    parser = argparse.ArgumentParser(description="Train, and publish each step to an engine on other devices.")
    parser.add_argument("model")
    parser.add_argument("--url", default="http://localhost:8000")
    parser.add_argument("--trainers", type=int, default=1, help="the first so many ranks train")
    parser.add_argument("--steps", type=int, default=3)
    parser.add_argument("--save", help="a folder for the trained model")
    args = parser.parse_args()
    with ParameterServer() as ps:
        (train if ps.rank < args.trainers else serve)(ps, args)


if __name__ == "__main__":
    main()
