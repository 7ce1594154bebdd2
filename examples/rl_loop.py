"""Teach a small language model to pick the larger of two digits, by policy gradient. Other processes roll out.

    python examples/rl_loop.py                                   # on a GPU if there is one, else on the CPU
    torchrun --nproc-per-node 2 examples/rl_loop.py              # FSDP2, with a worker for each rank
    python examples/rl_loop.py --endpoint http://localhost:8000  # rollouts from vLLM; see docs/vllm.md
    python examples/rl_loop.py --async                           # never wait for an update; rollouts may lag a step

The lines marked "sync" are all there is to getting the weights across.
"""

import argparse
import multiprocessing
import os
import random
import re
import time
from concurrent.futures import ProcessPoolExecutor

import httpx
import torch
import torch.distributed as dist
import transformers
from torch import Tensor
from torch.distributed.fsdp import fully_shard

from checkpoint_engine import ParameterServer, VllmEngine, receive_into

QUESTIONS, TRIES, ANSWER_TOKENS = 8, 5, 2  # In each step, on each rank.

Rollouts = tuple[Tensor, Tensor]
"""The tokens of each answer, and their log-probabilities."""


def load(name: str, device: str, pretrained: bool) -> transformers.PreTrainedModel:
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    models, config = transformers.AutoModelForCausalLM, transformers.AutoConfig.from_pretrained(name)
    dtype = torch.float32 if device == "cpu" else torch.bfloat16  # Many CPUs are slow at bf16.
    model = models.from_pretrained(name, dtype=dtype) if pretrained else models.from_config(config, dtype=dtype)
    return model.to(device).eval()


def log_probs(model: transformers.PreTrainedModel, prompts: Tensor, answers: Tensor) -> Tensor:
    tokens = torch.cat([prompts, answers[:, :-1]], 1).to(model.device)
    logits = model(tokens, use_cache=False, logits_to_keep=answers.shape[1]).logits.float()
    return logits.log_softmax(-1).gather(2, answers[..., None].to(model.device))[..., 0]


class Worker:
    """The worker process's state. It starts with random weights, and knows only what it is sent."""

    model: transformers.PreTrainedModel

    @classmethod
    def start(cls, name: str, device: str, seed: int) -> None:
        torch.manual_seed(seed)
        cls.model = load(name, device, pretrained=False)

    @classmethod
    def take_update(cls, address: str) -> None:
        receive_into(cls.model, address)  # sync

    @classmethod
    @torch.no_grad()
    def roll_out(cls, prompts: Tensor) -> Rollouts:
        tokens = prompts.to(cls.model.device)
        for _ in range(ANSWER_TOKENS):
            logits = cls.model(tokens, use_cache=False, logits_to_keep=1).logits[:, -1]
            tokens = torch.cat([tokens, logits.float().softmax(-1).multinomial(1)], 1)
        answers = tokens[:, -ANSWER_TOKENS:].cpu()
        return answers, log_probs(cls.model, prompts, answers).cpu()


def roll_out_on_vllm(endpoint: str, prompts: Tensor) -> Rollouts:
    sampling = {"max_tokens": ANSWER_TOKENS, "temperature": 1, "top_p": 1, "ignore_eos": True}
    body = {"prompt": prompts.tolist(), "logprobs": 0, "return_tokens_as_token_ids": True, **sampling}
    reply = httpx.post(f"{endpoint}/v1/completions", json=body, timeout=300).raise_for_status().json()
    choices = [choice["logprobs"] for choice in sorted(reply["choices"], key=lambda choice: choice["index"])]
    answers = [[int(token.removeprefix("token_id:")) for token in choice["tokens"]] for choice in choices]
    return torch.tensor(answers), torch.tensor([choice["token_logprobs"] for choice in choices])


class Trainer:
    """AdamW on fp32 master weights. The model holds them rounded to bf16, exactly as the workers get them."""

    def __init__(self, model: transformers.PreTrainedModel, learning_rate: float) -> None:
        if dist.is_initialized():
            for layer in model.model.layers:
                fully_shard(layer)
            fully_shard(model)
        self._parameters = list(model.parameters())
        self._masters = [local(parameter).detach().to(torch.float32, copy=True) for parameter in self._parameters]
        self._optimiser = torch.optim.AdamW(self._masters, learning_rate, weight_decay=0, fused=True)
        self._round()

    def step(self, loss: Tensor) -> float:
        """Returns the share of this rank's weights that changed."""
        loss.backward()
        for parameter, master in zip(self._parameters, self._masters, strict=True):
            master.grad, parameter.grad = local(parameter.grad).float(), None
        self._optimiser.step()
        self._optimiser.zero_grad()
        return self._round()

    @torch.no_grad()
    def _round(self) -> float:
        changed = 0
        for parameter, master in zip(self._parameters, self._masters, strict=True):
            rounded = master.bfloat16().to(parameter.dtype)
            changed += torch.count_nonzero(rounded != local(parameter))
            local(parameter).copy_(rounded)
        return int(changed) / sum(master.numel() for master in self._masters)


def local(tensor: Tensor) -> Tensor:
    return tensor.to_local() if dist.is_initialized() else tensor


def mean_over_ranks(value: float, device: str) -> float:
    total = torch.tensor(value, device=device)
    if dist.is_initialized():
        dist.all_reduce(total)
    return total.item() / (dist.get_world_size() if dist.is_initialized() else 1)


def train(args: argparse.Namespace, ps: ParameterServer, worker: ProcessPoolExecutor, device: str) -> None:
    tokenizer, rng = transformers.AutoTokenizer.from_pretrained(args.model), random.Random(ps.rank)
    model = load(args.model, device, pretrained=True)
    trainer = Trainer(model, args.learning_rate)
    tolerance = 1e-3 if device == "cpu" and not args.endpoint else 0.15  # Other kernels round otherwise.

    def ask_worker(paths: list[tuple[str, str]]) -> None:
        worker.submit(Worker.take_update, paths[ps.rank][1]).result()  # sync

    target = VllmEngine(args.endpoint) if args.endpoint else ask_worker  # sync
    weights = dict(model.named_parameters())  # sync
    options, updates = {"dtype": torch.bfloat16, "keep": args.keep}, []  # sync
    for step in range(args.steps):
        start = time.perf_counter()
        may_lag = args.asynchronous and 0 < step < args.steps - 1
        if args.asynchronous:
            updates = [*updates[-1:], ps.publish_async(f"step-{step}", weights, target, **options)]  # sync
            report = updates[0 if may_lag else -1].result()  # sync
        else:
            report = ps.publish(f"step-{step}", weights, target, **options)  # sync

        pairs = [pair for _ in range(QUESTIONS) for pair in [rng.sample(range(10), 2)] * TRIES]
        prompts = tokenizer([f"max({a},{b})=" for a, b in pairs], return_tensors="pt").input_ids
        if args.endpoint:
            answers, theirs = roll_out_on_vllm(args.endpoint, prompts)
        else:
            answers, theirs = worker.submit(Worker.roll_out, prompts).result()
        texts = tokenizer.batch_decode(answers)
        right = [bool(re.match(rf" ?{max(pair)}(?!\d)", text)) for pair, text in zip(pairs, texts, strict=True)]
        rewards = torch.tensor(right, dtype=torch.float32).view(QUESTIONS, TRIES)

        ours = log_probs(model, prompts, answers)
        if (gap := (ours.detach().cpu() - theirs).abs().mean().item()) > tolerance and not may_lag:
            raise SystemExit(f"the worker's log-probabilities differ from the trainer's by {gap:.3g}")
        advantages = (rewards - rewards.mean(1, keepdim=True)).flatten().to(device)
        if may_lag:  # Truncated importance sampling makes up for the older policy.
            advantages *= (ours.detach() - theirs.to(device)).sum(1).exp().clamp(max=2)
        changed = mean_over_ranks(trainer.step(-(advantages * ours.sum(1)).mean()), device)
        reward = mean_over_ranks(rewards.mean().item(), device)
        if ps.rank == 0:
            print(
                f"step {step:3}  reward {reward:.2f}  version {report.version[:8]}  "
                f"pause {report.pause_seconds:.3f} s  log-prob gap {gap:.0e}  "
                f"weights changed {changed:6.2%}  took {time.perf_counter() - start:.1f} s",
                flush=True,
            )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--steps", type=int, default=30)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="like Llama, a token a digit")
    parser.add_argument("--learning-rate", type=float, default=2e-5)
    parser.add_argument("--keep", type=int, default=0, help="snapshots to keep; with 2, a failed update is undone")
    parser.add_argument("--endpoint", help="the URL of a vLLM server of the same model, to make the rollouts")
    parser.add_argument("--async", action="store_true", dest="asynchronous", help="publish in the background")
    args = parser.parse_args()

    with ParameterServer() as ps:  # sync
        device = f"cuda:{torch.cuda.current_device()}" if ps.device_manager.device_type == "cuda" else "cpu"
        if "RANK" in os.environ:
            ps.init_process_group()
        spawn = multiprocessing.get_context("spawn")
        with ProcessPoolExecutor(1, spawn, Worker.start, (args.model, device, ps.rank)) as worker:
            if not args.endpoint:
                worker.submit(int).result()  # Its start-up is no part of the first pause.
            train(args, ps, worker, device)


if __name__ == "__main__":
    main()
