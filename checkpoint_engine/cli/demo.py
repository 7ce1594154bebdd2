"""Workers with random weights take a real model from a trainer, and are compared with one loaded normally."""

import argparse
import os
from contextlib import ExitStack
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
from tqdm import tqdm

from checkpoint_engine.base.sockets import free_port
from checkpoint_engine.cli.launch import Child
from checkpoint_engine.errors import ResourceError, SourceError
from checkpoint_engine.loaders.filling import Filler
from checkpoint_engine.ps import ParameterServer
from checkpoint_engine.transports.buckets import Bucket
from checkpoint_engine.update.report import Report
from checkpoint_engine.update.worker.loader import Loader
from checkpoint_engine.update.worker.receiver import receive


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a Hugging Face name, or a folder"
    )
    parser.add_argument("--prompt", default="What is the capital of France?")


def run(args: argparse.Namespace) -> int:
    if find_spec("transformers") is None:
        raise ResourceError("the demo needs transformers. Run: pip install transformers")
    folder = _find_model(args.model)
    gpus = torch.cuda.device_count() if torch.cuda.is_available() else 0
    places = [f"cuda:{index}" for index in range(gpus)] or ["cpu", "cpu"]
    print(f"Starting {len(places)} ranks and {len(places)} workers on {'the GPUs' if gpus else 'the CPU'}.")
    port = free_port()
    with ExitStack() as stack:
        pairs = [
            stack.enter_context(Child(_Pair, rank, len(places), port, place, folder, args.prompt))
            for rank, place in enumerate(places)
        ]

        def on_all(method: str) -> list[Any]:
            for pair in pairs:
                pair.start(method)
            return [pair.result() for pair in pairs]

        print(f"\nPrompt: {args.prompt}\n\nWith random weights:")
        _print_each(map(repr, on_all("answer")))
        report = on_all("publish")[0]
        print("\nAfter the update:")
        _print_each(map(repr, on_all("answer")))
        equal = on_all("matches_reference")
        print("\nLogits equal those of a normally loaded model:")
        _print_each("yes" if same else "NO" for same in equal)
        print(f"\n{report}")
        on_all("close")
    return 0 if all(equal) else 1


def _print_each(texts: Any) -> None:
    for rank, text in enumerate(texts):
        print(f"  worker {rank}: {text}")


def _find_model(model: str) -> Path:
    if (folder := Path(model).expanduser()).is_dir():
        return folder
    from huggingface_hub import snapshot_download

    try:
        patterns = ["*.safetensors", "*.json", "*.txt", "*.model", "*.jinja"]
        return Path(snapshot_download(model, allow_patterns=patterns, ignore_patterns=["*/*", "consolidated*"]))
    except Exception as error:
        raise SourceError(f"{model} is not a folder, and cannot be downloaded: {error}") from error


def _load(folder: Path, place: str | torch.device, dtype: str | torch.dtype = "auto") -> Any:
    import transformers

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=dtype).to(place).eval()
    for parameter in model.parameters():  # They may lie in a mapped file, and BLAS rounds by alignment.
        parameter.data = parameter.data.clone()
    return model


class _Pair:
    """A rank with a trainer's model, and the handle to its worker."""

    def __init__(self, rank: int, size: int, port: int, place: str, folder: Path, prompt: str) -> None:
        self._stack = ExitStack()
        self._worker = self._stack.enter_context(Child(_Worker, rank, size, place, folder, prompt))
        self._ps = self._stack.enter_context(
            ParameterServer(rank=rank, world_size=size, master_addr="127.0.0.1", master_port=port, device=place)
        )
        self._trained = _load(folder, place)  # It stands for a trainer's model.

    def answer(self) -> Any:
        return self._worker.call("answer")

    def publish(self) -> Report:
        def req_func(paths: list[tuple[str, str]]) -> None:
            self._worker.call("take", paths[self._ps.rank][1])

        return self._ps.publish("demo", self._trained, req_func, keep=0, replicated=True, verify=True)

    def matches_reference(self) -> Any:
        return self._worker.call("matches_reference")

    def close(self) -> None:
        self._stack.close()


class _Worker:
    def __init__(self, rank: int, size: int, place: str, folder: Path, prompt: str) -> None:
        import transformers

        transformers.logging.set_verbosity_error()
        torch.set_num_threads(max(1, len(os.sched_getaffinity(0)) // size))
        torch.manual_seed(rank)
        self._rank, self._folder = rank, folder
        config = transformers.AutoConfig.from_pretrained(folder)
        self._model = transformers.AutoModelForCausalLM.from_config(config).to(place).eval()
        self._tokenizer = tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
        if tokenizer.chat_template:
            chat = [{"role": "user", "content": prompt}]
            prompt = tokenizer.apply_chat_template(chat, tokenize=False, add_generation_prompt=True)
        self._prompt = tokenizer(prompt, return_tensors="pt", add_special_tokens=not tokenizer.chat_template).to(place)

    def answer(self) -> Any:
        tokens = self._model.generate(**self._prompt, max_new_tokens=16, do_sample=False)
        return self._tokenizer.decode(tokens[0, self._prompt.input_ids.shape[1] :], skip_special_tokens=True)

    def take(self, address: str) -> None:
        """`receive_into`, with a progress bar."""
        filler = Filler(self._model, strict=True)
        total = sum(tensor.nbytes for tensor in self._model.state_dict().values())
        label = f"worker {self._rank}"
        with tqdm(
            desc=label, total=total, unit="B", unit_scale=True, position=self._rank, disable=None, leave=False
        ) as bar:

            def load(bucket: Bucket) -> None:
                filler.run(bucket)
                bar.update(bucket.nbytes)

            receive(address, None, Loader(filler.choose, load, None))

    def matches_reference(self) -> bool:
        reference = _load(self._folder, self._model.device, self._model.dtype)
        with torch.no_grad():
            return torch.equal(self._model(**self._prompt).logits, reference(**self._prompt).logits)
