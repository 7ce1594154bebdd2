"""Publish every architecture that both transformers and vLLM can build tiny, and compare with a normal load.

    scripts/with_vllm.sh python -m tests.vllm.sweep [MODEL_TYPE ...]

It exits with 1 if any is left wrong, or fails after a weight has changed.
"""

import logging
import multiprocessing
import os
import sys
import tempfile
import traceback
import warnings
from collections import Counter
from pathlib import Path

import torch
import transformers

from checkpoint_engine import ParameterServer, model_tensors
from checkpoint_engine.errors import CheckpointEngineError
from tests.support.jobs import bucket_setting
from tests.vllm import in_process, shrinking
from tests.vllm.inspector import tensors_in_use

RIGHT, REFUSED, WRONG, UNBUILT = "right", "refused beforehand", "WRONG", "cannot be built tiny"
_LIMIT_S = 240


def _last_line(error):
    return f"{type(error).__name__}: {' '.join(str(error).split())[-400:]}"


def _prepared(kind, name, root):
    """Two saved models, and the first config with which vLLM loads them."""
    errors = []
    for make_config in shrinking.configs(kind):
        try:
            for seed in (1, 2):
                shrinking.build(name, make_config(), seed).save_pretrained(root / str(seed))
            return in_process.Worker(root / "2")
        except Exception as error:
            errors.append(error)
    raise errors[0]


def _differing(worker, expected):
    found = tensors_in_use(worker.model)
    return [name for name in expected if name not in found or found[name] != expected[name]]


def outcome_of(kind, name, root):
    """A module goes to an engine that started on other weights, and to one on dummy weights. Then its folder does."""
    try:
        expected = tensors_in_use(_prepared(kind, name, root).model)
        again = tensors_in_use(in_process.Worker(root / "2").model)
        model = getattr(transformers, name).from_pretrained(root / "2")
    except Exception as error:
        return UNBUILT, _last_line(error)
    expected = {key: mark for key, mark in expected.items() if again[key] == mark}  # The others are scratch memory.
    refusals, notes = [], []
    with ParameterServer(device="cpu", timeout=60) as ps:
        for load in ("auto", "dummy"):
            try:
                worker = in_process.Worker(root / "1", load=load)
            except Exception:
                continue
            try:
                for step, source in enumerate([model, root / "1", root / "2"]):
                    before = tensors_in_use(worker.model)
                    tensors = source if isinstance(source, Path) else model_tensors(source)
                    report = ps.publish(f"{load} {step}", tensors, worker.req_func, verify=True)
                    if step != 1 and (wrong := _differing(worker, expected)):
                        return WRONG, f"{load}, step {step}: {wrong[:4]}"
                notes = [f"missing {report.missing[:3]}"] * bool(report.missing)
            except CheckpointEngineError as error:
                if set(error.workers.values()) - {"untouched"} or _differing(worker, before):
                    return WRONG, f"{load}, step {step}: {_last_line(error)}"
                refusals.append(f"{load}, step {step}: {_last_line(error)}")
    return (REFUSED, refusals[0]) if refusals else (RIGHT, " ".join(notes))


def _report(kind, name, pipe):
    heard = []
    handler = logging.Handler(logging.WARNING)
    handler.emit = lambda record: heard.append(record.getMessage()[:200]) if record.levelname == "WARNING" else None
    logging.getLogger("checkpoint_engine").handlers, logging.getLogger("checkpoint_engine").propagate = [handler], False
    with tempfile.TemporaryDirectory() as root:
        try:
            verdict, note = outcome_of(kind, name, Path(root))
        except Exception:
            verdict, note = WRONG, traceback.format_exc()
    pipe.send((verdict, " ".join([note, *dict.fromkeys(heard)])))


def main(kinds):
    os.environ.update(in_process.ENV, **bucket_setting(300_000), PS_ROUTE="streamed", VLLM_LOGGING_LEVEL="CRITICAL")
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity(logging.CRITICAL)
    transformers.logging.disable_progress_bar()
    torch.set_num_threads(1)
    in_process.import_vllm()
    from vllm import ModelRegistry

    known, counts = ModelRegistry.get_supported_archs(), Counter()
    for kind, name in sorted(shrinking.architectures().items()):
        if name in known and (kind in kinds or not kinds):
            reader, writer = multiprocessing.Pipe(duplex=False)
            child = multiprocessing.get_context("fork").Process(target=_report, args=(kind, name, writer))
            child.start()
            writer.close()
            try:
                verdict, note = reader.recv() if reader.poll(_LIMIT_S) else (WRONG, "it hung")
            except EOFError:
                verdict, note = WRONG, "it crashed"
            child.kill()
            child.join()
            counts[verdict] += 1
            print(f"{kind:32} {verdict:22} {note}", flush=True)
    print(dict(counts))
    return bool(counts[WRONG])


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
