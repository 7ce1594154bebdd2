"""A tiny model, what SGLang makes of it in a normal load, and a server with ranks that update it."""

from contextlib import ExitStack, closing, contextmanager
from functools import cached_property

from tests.sglang.servers import Server
from tests.support import tiny
from tests.support.actors import Actors
from tests.support.jobs import Job, bucket_setting

DUMMY = ("--load-format", "dummy")

_CHANGES = {
    "deepseek_v3": {  # As in the published models. SGLang needs these.
        "rope_parameters": {
            "rope_type": "yarn",
            "rope_theta": 1e4,
            "factor": 2.0,
            "original_max_position_embeddings": 256,
        },
        "moe_layer_freq": 1,
        "topk_method": "noaux_tc",
        "scoring_func": "sigmoid",
    }
}


class Scene:
    """`normal` is what `observe` gives after a normal load of `weights`. `other` are other weights of that model."""

    def __init__(self, launcher, folder, kind, workers=2, flags=(), generates=True, **changes):
        self.weights = tiny.write(folder / "model", kind, **_CHANGES.get(kind, {}), **changes)
        self.other = {name: tensor.flip(0) for name, tensor in self.weights.items()}
        self.model = folder / "model"
        self._launcher, self._folder, self._workers, self._generates = launcher, folder, workers, generates
        self._flags = ("--tp-size", str(workers), *flags)

    @cached_property
    def normal(self):
        with closing(Server(self._launcher, self._folder, self.model, *self._flags)) as server:
            return self._observe(server.wait())

    @contextmanager
    def running(self, *flags, route="streamed", **options):
        """Within, there are a `server` and its ranks. Buckets are smaller than most of the tensors."""
        assert self.normal  # Now, so that only one server runs at a time.
        with ExitStack() as stack:
            server = Server(self._launcher, self._folder, self.model, *self._flags, *flags, **options)
            self.server = stack.enter_context(closing(server))
            actors = stack.enter_context(closing(Actors()))
            self.job = Job(actors, self._workers, route, bucket_setting(20_000), workers=[None] * self._workers)
            server.wait()
            yield self

    def observe(self):
        return self._observe(self.server)

    def _observe(self, server):
        return server.checksums(), server.answer() if self._generates else None

    def publish(self, name, tensors, engine=None, **options):
        """Rank 0 holds the tensors. Returns its report."""

        def publish(state, engine):
            return state.ps.publish(name, None if state.rank else tensors, engine, **options)

        return self.job.each(publish, engine or self.server.engine)[0]
