"""Give a checkpoint on disk, or another job's, to running engines."""

import argparse
import logging
import time

from checkpoint_engine import distributed
from checkpoint_engine.cli import engines, launch, positive
from checkpoint_engine.errors import UsageError
from checkpoint_engine.ps import ParameterServer
from checkpoint_engine.replication.metas import write_metas

logger = logging.getLogger(__name__)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--checkpoint-path", help="a model folder or a file")
    add("--checkpoint-name", default="my-checkpoint-iter-0")
    engines.add_arguments(parser)
    add("--endpoint", default=engines.ENDPOINT, help="the engine's URL (default: %(default)s)")
    add(
        "--inference-parallel-size",
        type=positive,
        default=8,
        help="workers in each engine; the first rank of each such group calls the endpoint (default: %(default)s)",
    )
    add(
        "--update-method",
        choices=["broadcast", "p2p", "all"],
        default="broadcast",
        help="update every engine, only the first group's, or one and then the other (default: %(default)s)",
    )
    add("--save-metas-file", metavar="PATH", help="write the JSON with which another job can fetch the checkpoint")
    add("--load-metas-file", metavar="PATH", help="fetch the checkpoint from the job that wrote this file")
    add("--metas-url", metavar="URL", help="fetch the checkpoint from the job whose service this is")
    add("--sleep-time", type=_rest, default=0, metavar="SECONDS", help="stay afterwards, for other jobs to fetch from")
    add("--custom-dist", metavar="BACKEND", help="'vllm_nccl' is accepted, and changes nothing")
    add("--verify", action="store_true", help="have workers hash what they are given")
    launch.add_arguments(parser)


def _rest(text: str) -> float:
    if not 0 <= (seconds := float(text)) < 1e9:
        raise argparse.ArgumentTypeError("must be 0 or more, and below 1e9")
    return seconds


def run(args: argparse.Namespace) -> int:
    if args.load_metas_file and args.metas_url:
        raise UsageError("give --load-metas-file or --metas-url, not both")
    if not (args.checkpoint_path or args.load_metas_file or args.metas_url):
        raise UsageError("give --checkpoint-path, --load-metas-file or --metas-url")
    distributed.use_backend(args.custom_dist)
    launch.run_as_job(_update, args)
    return 0


def _update(args: argparse.Namespace) -> None:
    name, group_size, timeout = args.checkpoint_name, args.inference_parallel_size, args.timeout
    engine = engines.engine_at(args.endpoint, args)
    with ParameterServer(device=args.device, timeout=timeout) as ps:

        def say(what: object) -> None:
            if ps.rank == 0:
                logger.info("%s", what)

        if metas := args.load_metas_file or args.metas_url:
            say(ps.fetch(name, metas, timeout=timeout))
        else:
            ps.register_checkpoint(name, files=[args.checkpoint_path])
            ps.gather_metas(name, timeout=timeout)
        if args.save_metas_file and ps.rank == 0:
            write_metas(args.save_metas_file, ps.get_metas())
        first_group = range(min(group_size, ps.world_size))
        everyone = range(ps.world_size)
        rounds = {"broadcast": [everyone], "p2p": [first_group], "all": [everyone, first_group]}
        for ranks in rounds[args.update_method]:
            own = [engine] if ps.rank % group_size == 0 else []
            say(ps.update(name, own, timeout, ranks, verify=args.verify, check_finite=args.check_finite))
        if args.sleep_time:
            say(f"staying for {args.sleep_time:g} s")
            time.sleep(args.sleep_time)
