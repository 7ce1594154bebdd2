"""Publish every architecture that both transformers and vLLM can build tiny, and compare with a normal load.

    scripts/with_vllm.sh python -m tests.vllm.sweep [MODEL_TYPE ...]

It exits with 1 if any is left wrong, or fails otherwise than by a refusal.
"""

import logging
import multiprocessing
import os
import sys
import tempfile
import traceback
import warnings
from collections import Counter
from contextlib import suppress
from itertools import chain
from pathlib import Path

import torch
import transformers

from checkpoint_engine import ParameterServer, model_tensors
from checkpoint_engine.errors import CheckpointEngineError
from checkpoint_engine.fleet.rollout import is_refusal
from tests.support.jobs import bucket_setting
from tests.vllm import in_process, shrinking
from tests.vllm.inspector import tensors_in_use

RIGHT, REFUSED, WRONG, UNBUILT = "right", "refused beforehand", "WRONG", "cannot be built tiny"
_LIMIT_S = 240


def _last_line(error):
    return f"{type(error).__name__}: {' '.join(str(error).split())[-400:]}"


def _worker(folder, **options):
    """Some hybrid models can be configured only with the prefix cache."""
    return in_process.Worker(folder, enable_prefix_caching=True, **options)


def _expected(folder, **place):
    """What a normal load leaves in a worker, without the scratch memory that differs from one load to the next."""
    first, second = (tensors_in_use(_worker(folder, **place).model) for _ in range(2))
    return dict(first.items() & second.items())


def _differing(worker, expected):
    found = tensors_in_use(worker.model)
    return sorted(name for name in expected if found.get(name) != expected[name])


def outcome_of(kind, root, variant=()):
    """A module is published, then other weights, then the module's folder.

    They go to an engine that started on the other weights, and to the second of two workers on dummy weights.
    """
    try:
        for seed in (1, 2):
            shrinking.save(kind, root / str(seed), seed, *variant)
        model = getattr(transformers, shrinking.architectures()[kind]).from_pretrained(root / "2")
        engines = {"from files": (_worker(root / "1"), _expected(root / "2"))}
    except Exception as error:
        return UNBUILT, _last_line(error)
    for place in ({"rank": 1, "tp": 2}, {}):
        with suppress(Exception):
            engines["on dummies"] = _worker(root / "1", load="dummy", **place), _expected(root / "2", **place)
            break
    refusals, note = [], ""
    with ParameterServer(device="cpu", timeout=60) as ps:
        for start, (worker, expected) in engines.items():
            try:
                for step, source in enumerate([model_tensors(model), root / "1", root / "2"]):
                    before = tensors_in_use(worker.model)
                    report = ps.publish(f"{start} {step}", source, worker.req_func, verify=True)
                    if step != 1 and (wrong := _differing(worker, expected)):
                        return WRONG, f"{start}, step {step}: {wrong[:4]}"
                note = f"{report.delivered_bytes / report.total_bytes:.0%} of the bytes {start}"
            except CheckpointEngineError as error:
                if not is_refusal(error) or _differing(worker, before):
                    return WRONG, f"{start}, step {step}: {_last_line(error)}"
                refusals.append(f"{start}, step {step}: {str(error).splitlines()[0][-400:]}")
    return (REFUSED, refusals[0]) if refusals else (RIGHT, note)


def _report(kind, variant, pipe):
    """In a child process, since vLLM patches some of transformers' classes. The package's warnings join the note."""
    heard, handler, logger = [], logging.Handler(logging.WARNING), logging.getLogger("checkpoint_engine")
    handler.emit = lambda record: heard.append(record.getMessage()[:200]) if record.levelname == "WARNING" else None
    logger.handlers, logger.propagate = [handler], False
    with tempfile.TemporaryDirectory() as root:
        try:
            verdict, note = outcome_of(kind, Path(root), variant)
        except Exception:
            verdict, note = WRONG, traceback.format_exc()
    pipe.send((verdict, "; ".join([note, *dict.fromkeys(heard)])))


def _in_a_child(kind, variant):
    reader, writer = multiprocessing.Pipe(duplex=False)
    child = multiprocessing.get_context("fork").Process(target=_report, args=(kind, variant, writer))
    child.start()
    writer.close()
    try:
        return reader.recv() if reader.poll(_LIMIT_S) else (WRONG, "it hung")
    except EOFError:
        return WRONG, "it crashed"
    finally:
        child.kill()
        child.join()


def main(kinds):
    os.environ.update(in_process.ENV, **bucket_setting(300_000), PS_ROUTE="streamed", VLLM_LOGGING_LEVEL="CRITICAL")
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity(logging.CRITICAL)
    transformers.logging.disable_progress_bar()
    torch.set_num_threads(1)
    in_process.import_vllm()
    from vllm import ModelRegistry

    for name in ("gelu_new", "gelu_quick", "gelu_fast", "gelu_and_mul", "gelu_tanh_and_mul"):
        setattr(torch.ops._C, name, None)  # They are looked up, but not called.

    known, counts = ModelRegistry.get_supported_archs(), Counter()
    for kind, name in sorted(shrinking.architectures().items()):
        if name in known and (kind in kinds or not kinds):
            tries = (_in_a_child(kind, variant) for variant in shrinking.VARIANTS)
            first = next(tries)
            verdict, note = next((found for found in chain([first], tries) if found[0] != UNBUILT), first)
            counts[verdict] += 1
            print(f"{kind:32} {verdict:22} {note}", flush=True)
    print(dict(counts))
    return bool(counts[WRONG])


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
