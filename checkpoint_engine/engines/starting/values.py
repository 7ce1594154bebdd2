"""The checks of a checkpoint's values that a trainer makes before an update. A starting worker makes them itself."""

from collections.abc import Iterable

import numpy as np
import torch
from torch import Tensor

from checkpoint_engine.errors import MismatchError, SourceError, name_some
from checkpoint_engine.layout.catalogue import Catalogue
from checkpoint_engine.layout.masks import tensors_in
from checkpoint_engine.layout.wants import Want
from checkpoint_engine.store.flaws import flaws_of_regions
from checkpoint_engine.transports.buckets import Bucket
from checkpoint_engine.transports.choosing import Published
from checkpoint_engine.transports.needs import Choice, Needs


def require_sound(bucket: Bucket, needs: Needs) -> None:
    """Raises if a bucket has NaN, infinities that are no constants, or values too large for this worker's float16."""
    catalogue, weights = bucket.views.catalogue, bucket.weights()
    flaws = flaws_of_regions(weights, lambda name: catalogue.shapes[catalogue.index[name]])
    if flaws.not_finite:
        found = name_some([f"{name!r} has {flaw}" for name, flaw in flaws.not_finite.items()])
        raise SourceError(f"it has values that are not finite, and would ruin the engine's answers: {found}")
    if flaws.beyond_float16:
        cast = np.intersect1d(catalogue.find(flaws.beyond_float16), tensors_in([needs.float16]))
        if names := [repr(catalogue.names[tensor]) for tensor in cast.tolist()]:
            raise MismatchError(
                f"it has values above 65504 in {name_some(names)}, which the engine holds in float16, where they would "
                "become infinite. Start the engine in bfloat16 or float32"
            )


def require_tied_equal(published: Published, choice: Choice) -> None:
    """Raises unless the tensors that this worker ties are equal in the rows that it takes."""
    for pair in choice.needs.tied:
        first, second = _fetch(published, pair, _rows_taken(published.catalogue, choice.want, pair))
        if not (torch.equal(first.to(second.dtype), second) or torch.equal(second.to(first.dtype), first)):
            raise MismatchError(
                f"{pair[0]!r} and {pair[1]!r} are tied in the engine, but differ in the checkpoint. Tie them in the "
                "trainer, as with model.tie_weights(), or start the engine with tie_word_embeddings=false"
            )


def _rows_taken(catalogue: Catalogue, want: Want | None, names: Iterable[str]) -> slice:
    """The span of the rows that a want has of these tensors, as far as all of them have such rows."""
    want, tensors = want or Want.everything(catalogue), catalogue.find(names)
    taken, rows = want.take(np.isin(want.tensor, tensors)), int(catalogue.shape[tensors, 0].min())
    first, last = taken.start[:, 0].min(initial=rows), (taken.start + taken.size)[:, 0].max(initial=0)
    return slice(int(first), max(int(first), min(int(last), rows)))


def _fetch(published: Published, names: tuple[str, ...], rows: slice) -> list[Tensor]:
    copies: dict[str, Tensor] = {}

    def keep(bucket: Bucket) -> None:
        copies.update((name, tensor.to("cpu", copy=True)) for name, tensor in bucket.weights())

    published.load(Choice(Want.of(published.catalogue, dict.fromkeys(names, rows))), keep)
    return [copies.get(name, torch.empty(0)) for name in names]
