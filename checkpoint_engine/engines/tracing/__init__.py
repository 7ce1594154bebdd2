"""Learn what an engine's own loader does with a checkpoint, by running it on tensors that have no memory.

One trace gives the regions that a worker needs, the plain copies that put them in place, the tensors that only the
loader itself can load, and the parameters that get nothing. It knows no engine and no architecture.
"""
