"""What HiCache needs of CUDA, so that it can run on the CPU with the "direct" copies and the layout "layer_first"."""


def _copy_rows(src_layers, dst_layers, src_indices, dst_indices, page_size):
    for source, destination in zip(src_layers, dst_layers, strict=True):
        destination[dst_indices] = source[src_indices]


def install():
    from sglang.srt.mem_cache.pool_host import common, mha

    common._cuda_host_register = lambda *args, **kwargs: None
    mha.require_kvcacheio_ops = lambda *args, **kwargs: None
    mha.transfer_kv_direct = _copy_rows
