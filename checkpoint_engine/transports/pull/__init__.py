"""Remote workers read their slices out of the owners' rings, by CUDA IPC or by NIXL, while their engines are paused."""
