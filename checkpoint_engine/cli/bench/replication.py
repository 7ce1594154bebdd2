"""Fetches and deltas, against a bare TCP stream and against XOR with zstd. Each codec runs on one thread."""

import logging
import os
import socket
import tracemalloc
from collections.abc import Iterator, Mapping
from contextlib import closing
from importlib.util import find_spec
from itertools import chain
from typing import Any

import numpy as np
import torch
import zstandard
from torch import Tensor

from checkpoint_engine.cli.bench import network
from checkpoint_engine.cli.bench.measuring import Options, Row, best_of
from checkpoint_engine.cli.bench.network import LINK_BITS_PER_S
from checkpoint_engine.cli.bench.workloads import random_weights, total_bytes
from checkpoint_engine.cli.launch import Child
from checkpoint_engine.devices.host import SharedMemory
from checkpoint_engine.errors import VerificationError
from checkpoint_engine.formats import patching
from checkpoint_engine.ps import ParameterServer, runtime_of
from checkpoint_engine.replication.block_layout import BATCH_BYTES, BLOCK_BYTES
from checkpoint_engine.replication.report import FetchReport

logger = logging.getLogger(__name__)

_PEERS = "XOR + zstd level 1"
_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
_WAIT_S = 600
_ENV = {"PS_TRANSPORT": "zmq", "PS_SERVE_ADDRESS": "", "HF_HUB_DISABLE_PROGRESS_BARS": "1"}

Tensors = dict[str, Tensor]


def rows(options: Options) -> Iterator[Row]:
    for measure in ("codec", "loopback", "link", "real_steps"):
        with Child(_Joiner, options, env=_ENV) as joiner:
            yield from joiner.call(measure)


def _change(tensors: Tensors, percent: float, rng: np.random.Generator) -> None:
    """Elements at random places get random other bits, which no codec can make smaller."""
    for tensor in tensors.values():
        flat = tensor.view(-1).view(torch.uint16).numpy()
        at = np.flatnonzero(rng.integers(0, 1000, len(flat), np.uint16) < 10 * percent)
        flat[at] ^= rng.integers(1, 1 << 16, len(at), np.uint16)


def _batches(old: Tensors, new: Tensors) -> list[list[patching.Patched]]:
    """The old and new bytes, in the blocks and batches that a fetch uses."""
    batches: list[list[patching.Patched]] = []
    passed = 0
    for name in new:
        before, after = (tensors[name].view(-1).view(torch.uint8).numpy() for tensors in (old, new))
        for low in range(0, len(after), BLOCK_BYTES):
            if passed >= len(batches) * BATCH_BYTES:
                batches.append([])
            batches[-1].append(patching.Patched(before[low : low + BLOCK_BYTES], after[low : low + BLOCK_BYTES], 2))
            passed += len(batches[-1][-1].new)
    return batches


def _xor_encode(batches: list[list[patching.Patched]]) -> list[bytes]:
    compressor, scratch = zstandard.ZstdCompressor(level=1), np.empty(BLOCK_BYTES, np.uint8)
    spans = (span for batch in batches for span in batch)
    return [compressor.compress(np.bitwise_xor(old, new, out=scratch[: len(new)]).data) for old, new, _ in spans]


def _xor_apply(frames: list[bytes], batches: list[list[patching.Patched]]) -> None:
    decompressor = zstandard.ZstdDecompressor()
    for frame, (old, new, _) in zip(frames, (span for batch in batches for span in batch), strict=True):
        np.bitwise_xor(old, np.frombuffer(decompressor.decompress(frame), np.uint8), out=new)


class _Source:
    """A trainer. It keeps two versions."""

    def __init__(self, scale: float, network_of: int | None = None) -> None:
        torch.set_num_threads(1)
        if network_of is not None:
            network.enter(network_of)
        self._ps, self._tensors, self._steps = ParameterServer(device="cpu"), random_weights(scale), 0
        self._rng = np.random.default_rng(0)

    def step(self, percent: float) -> dict[str, Any]:
        """A new version, of which no digest and no delta has been computed."""
        if percent:
            _change(self._tensors, percent, self._rng)
        self._steps += 1
        if self._steps > 2:
            self._ps.unregister_checkpoint(str(self._steps - 2))
        self._ps.register_checkpoint(str(self._steps), named_tensors=self._tensors, use_shared_memory_pool=True)
        self._ps.gather_metas(str(self._steps))
        return self._ps.get_metas()

    def stream(self, port: int) -> None:
        part = runtime_of(self._ps).registry.find(str(self._steps)).checkpoint
        assert part is not None
        arena = part.segments[0]
        with socket.create_connection(("127.0.0.1", port), _WAIT_S) as connection:
            connection.sendall(arena.memory.numpy().data[: total_bytes(self._tensors)])


class _Joiner:
    def __init__(self, options: Options) -> None:
        torch.set_num_threads(1)
        self._options = options

    def codec(self) -> list[Row]:
        old, found = random_weights(self._options.scale), []
        new, out = ({name: tensor.clone() for name, tensor in old.items()} for _ in range(2))
        for percent in (0.1, 1, 3, 10):
            for name, tensor in new.items():
                tensor.copy_(old[name])
            _change(new, percent, np.random.default_rng(0))
            found += self._codec(f"{percent:g}% changed", old, new, out, 3 if percent == 1 else None)
        return found

    def _codec(self, label: str, old: Tensors, new: Tensors, out: Tensors, target: float | None) -> list[Row]:
        changed, rebuilt = _batches(old, new), _batches(old, out)
        patches, frames = list(map(patching.encode, changed)), _xor_encode(changed)

        def encode() -> None:
            for batch in changed:
                patching.encode(batch)

        def apply() -> None:
            for (covered, patch), batch, truth in zip(patches, rebuilt, changed, strict=True):
                if patch:
                    patching.apply(patch, [span for span, inside in zip(batch, covered, strict=True) if inside])
                for span, whole, inside in zip(batch, truth, covered, strict=True):
                    if not inside:
                        np.copyto(span.new, whole.new)

        apply()
        if not all(torch.equal(out[name].view(torch.int16), new[name].view(torch.int16)) for name in new):
            raise VerificationError("the benchmark's delta did not give the new tensors")
        runs = encode, lambda: _xor_encode(changed), apply, lambda: _xor_apply(frames, rebuilt)
        encoding, xor_encoding, applying, xor_applying = best_of(self._options.repeats if target else 1, *runs)
        found = [
            Row(f"encode, {label}", encoding, _PEERS, xor_encoding, target, higher_is_better=True),
            Row(f"apply, {label}", applying, _PEERS, xor_applying, target, higher_is_better=True),
        ]
        if target:
            tracemalloc.start()
            encode()
            apply()
            peak = tracemalloc.get_traced_memory()[1]
            tracemalloc.stop()
            found.append(Row(f"working memory of both, {label}", peak / 1e6, "a batch", BATCH_BYTES / 1e6, 1, "MB"))
        return found

    def loopback(self) -> list[Row]:
        with (
            Child(_Source, self._options.scale) as source,
            ParameterServer(device="cpu") as ps,
            socket.create_server(("127.0.0.1", 0)) as listener,
            closing(SharedMemory()) as warm,
        ):
            metas = source.call("step", 0)
            ps.fetch("base", metas)
            nbytes = metas["total_bytes"]
            listener.settimeout(_WAIT_S)

            def stream(memory: SharedMemory) -> None:
                memory.grow(nbytes)
                source.start("stream", listener.getsockname()[1])
                left = memory.memory.numpy().data[:nbytes]
                with listener.accept()[0] as connection:
                    while left and (count := connection.recv_into(left)):
                        left = left[count:]
                source.result()

            def measure(kind: str, fresh: bool) -> Row:
                memories = [warm]

                def before() -> None:
                    metas.update(source.call("step", 0))
                    if "base" in runtime_of(ps).registry.entries:
                        ps.unregister_checkpoint("base", force=fresh)
                    if fresh:
                        memories.append(SharedMemory())
                    while len(memories) > 2:
                        memories.pop(1).close()

                runs = lambda: stream(memories[-1]), lambda: ps.fetch("base", metas)
                streaming, fetching = best_of(self._options.repeats, *runs, before=before)
                for memory in memories[1:]:
                    memory.close()
                name = f"full fetch on loopback, into {kind}"
                return Row(name, fetching, "a bare TCP stream", streaming, 0.6, higher_is_better=True)

            found = [measure("a warm pool", False), measure("new memory", True)]
            for percent in (0.1, 1, 3, 10, 100):
                sent = _follow(ps, source.call("step", percent)).network_bytes
                found.append(
                    Row(f"delta, {percent:g}% changed", sent / 1e6, "the checkpoint", nbytes / 1e6, 1.01, "MB")
                )
            return found

    def link(self) -> list[Row]:
        shaped = network.shape_own()
        network_of = None if shaped is None else os.getpid()
        with Child(_Source, self._options.scale, network_of) as source, ParameterServer(device="cpu") as ps:
            ps.fetch("base", source.call("step", 0))
            steps = [_follow(ps, source.call("step", 1)) for _ in range(self._options.repeats + 1)]
            step = min(steps, key=lambda report: report.seconds)
            whole = ps.fetch("whole", source.call("step", 0))
        name, times = "a step of 1% over 1 Gbit/s, shaped", (step.seconds, whole.seconds)
        if not shaped:
            name = "a step of 1% over 1 Gbit/s, computed from bytes"
            times = step.seconds + 8 * step.network_bytes / LINK_BITS_PER_S, 8 * whole.network_bytes / LINK_BITS_PER_S
        return [Row(name, times[0], "a full fetch", times[1], 10, higher_is_better=True)]

    def real_steps(self) -> list[Row]:
        if self._options.scale < 1 or find_spec("transformers") is None:
            logger.warning("leaving out the steps of %s: they need transformers, and a scale of 1 or more", _MODEL)
            return []
        found = []
        for rate, step, old, new in chain(_adamw(1e-6), _adamw(1e-5)):
            changed = sum(int((old[name].view(torch.int16) != new[name].view(torch.int16)).sum()) for name in new)
            with ParameterServer(device="cpu") as source, ParameterServer(device="cpu") as ps:
                ps.fetch("base", _offer(source, "old", old))
                sent = _follow(ps, _offer(source, "new", new)).network_bytes
            name = f"delta, SmolLM2-135M, AdamW at {rate:g}, step {step}: {2 * changed / total_bytes(new):.2%} changed"
            peers = sum(map(len, _xor_encode(_batches(old, new))))
            found.append(Row(name, sent / 1e6, _PEERS, peers / 1e6, 1.8, "MB", higher_is_better=True))
        return found


def _offer(ps: ParameterServer, name: str, tensors: Tensors) -> dict[str, Any]:
    ps.register_checkpoint(name, named_tensors=tensors)
    ps.gather_metas(name)
    return ps.get_metas()


def _follow(ps: ParameterServer, metas: Mapping[str, Any]) -> FetchReport:
    """Fetch the next version as a delta from the one checkpoint that `ps` has, and unregister that one."""
    (base,) = runtime_of(ps).registry.entries
    report = ps.fetch(metas["version"], metas, base)
    ps.unregister_checkpoint(base)
    return report


def _adamw(rate: float, steps: int = 4) -> Iterator[tuple[float, int, Tensors, Tensors]]:
    """The bf16 weights around the first and the last of some steps on fp32 master weights, each on other text."""
    from pydoc_data.topics import topics

    from transformers import AutoModelForCausalLM, AutoTokenizer

    model = AutoModelForCausalLM.from_pretrained(_MODEL, dtype=torch.float32)
    text = "\n".join(topics[topic] for topic in sorted(topics))[:20_000]
    tokens = AutoTokenizer.from_pretrained(_MODEL)(text, return_tensors="pt").input_ids[0]
    optimizer = torch.optim.AdamW(model.parameters(), lr=rate)
    for step, batch in enumerate(tokens[: steps * 256].view(steps, 2, 128), 1):
        old = {name: weight.detach().bfloat16() for name, weight in model.named_parameters()}
        model(input_ids=batch, labels=batch).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        if step in (1, steps):
            yield rate, step, old, {name: weight.detach().bfloat16() for name, weight in model.named_parameters()}
