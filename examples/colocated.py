"""A trainer and an engine that take turns on the same devices. Start one rank for each of the engine's workers.

    VLLM_SERVER_DEV_MODE=1 vllm serve MODEL -tp 2 --load-format checkpoint_engine --enable-sleep-mode \
        --gpu-memory-utilization 0.85
    torchrun --nproc-per-node 2 examples/colocated.py MODEL
"""

import argparse

import httpx
import torch
from transformers import AutoModelForCausalLM

from checkpoint_engine import ParameterServer, VllmEngine


def main() -> None:
    parser = argparse.ArgumentParser(description="Train, and publish each step to an engine on the same devices.")
    parser.add_argument("model")
    parser.add_argument("--url", default="http://localhost:8000")
    parser.add_argument("--steps", type=int, default=3)
    parser.add_argument("--save", help="a folder for the trained model")
    args = parser.parse_args()

    with ParameterServer() as ps:
        engine, device = VllmEngine(args.url, wake=True), ps.device_manager.device_type
        model = AutoModelForCausalLM.from_pretrained(args.model)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
        # All ranks see the same batch, which stands in for averaging their gradients.
        batch = torch.arange(32, device=device).view(2, 16)
        for step in range(args.steps + 1):
            if step:
                if ps.rank == 0:  # The engine would generate here. Then it gives up the devices.
                    httpx.post(f"{args.url}/sleep?level=1&mode=wait", timeout=600).raise_for_status()
                ps.store_based_barrier()
                model.to(device)(batch, labels=batch).loss.backward()
                optimizer.step()
                optimizer.zero_grad()
                model.to("cpu")
                torch.cuda.empty_cache()
            # Every rank has the whole model, so each keeps only a share. FSDP's shards need no such option.
            report = ps.publish(f"step-{step}", model, engine, replicated=True)
            if ps.rank == 0:
                print(report)
        if args.save and ps.rank == 0:
            model.save_pretrained(args.save)


if __name__ == "__main__":
    main()
