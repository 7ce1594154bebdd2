"""The settings of SGLang with which an update would hang, or would leave old weights in use."""

from sglang.srt.runtime_context import get_exec, get_parallel, is_control_broadcast_local


def why_no_updates() -> str:
    """The cause and the remedy, or nothing. Any of the engine's processes can tell."""
    settings = get_exec()
    if settings.moe.elastic_ep_backend is not None:
        cause, flag = "its workers read the experts that they take over from the original files", "--elastic-ep-backend"
    elif get_parallel().dwdp_size > 1:
        cause, flag = "its workers keep copies of each other's expert scales, made at the start", "--dwdp-size"
    elif settings.offload.offload_group_size > 0:
        cause, flag = "it keeps copies of offloaded weights that no loader reaches", "--offload-group-size"
    elif is_control_broadcast_local():
        cause = "its data-parallel groups pause in different steps, so one may wait for another for ever"
        flag = "--enable-dp-attention-local-control-broadcast"
    else:
        return ""
    return f"{cause}: start SGLang without {flag}"
