"""Room for file descriptors. A checkpoint in many files needs more than the usual soft limit of 1,024."""

import os
import resource

from checkpoint_engine.errors import ResourceError

_SPARE = 512  # For descriptors on their way to a worker, and for all else that the process opens.


def reserve_descriptors(count: int) -> bool:
    """Raise the soft limit if `count` more descriptors would come near it. False if the hard limit rules them out."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    try:
        needed = len(os.listdir("/proc/self/fd")) + count
    except OSError:  # Listing them takes one too.
        needed = soft + count
    if soft < min(hard, needed + _SPARE):
        # Not straight to the hard limit, which may be a billion: some programs loop over all possible descriptors.
        resource.setrlimit(resource.RLIMIT_NOFILE, (min(hard, 2 * (needed + _SPARE)), hard))
    return needed <= hard


def require_descriptors(count: int, headline: str) -> None:
    if not reserve_descriptors(count):
        raise out_of_descriptors(headline)


def keep_spare_descriptors(newest_fd: int) -> None:
    """Raise the soft limit if `newest_fd` is near it.

    This is cheap enough to call for each file that is opened. The kernel gives out the lowest free number, so
    `newest_fd` shows how many are in use.
    """
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if soft < min(hard, newest_fd + _SPARE):
        reserve_descriptors(1)


def out_of_descriptors(headline: str) -> ResourceError:
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    return ResourceError(
        f"{headline}: too many open files for this process's limit of {soft:,}, whose hard limit is {hard:,}. "
        "Raise that (ulimit -Hn, or docker run --ulimit nofile=65536), or use a checkpoint in fewer files"
    )
