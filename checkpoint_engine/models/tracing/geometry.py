"""Where each element of a tensor comes from, as integer arrays that broadcast to the tensor's shape.

An array has length 1 in each dimension along which it does not vary. So a matrix of 150,000 by 7,168 costs two vectors,
however its rows are permuted.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from math import prod
from typing import Any

import numpy as np
from numpy.typing import NDArray

from checkpoint_engine.base import wire
from checkpoint_engine.base.wire import Ints
from checkpoint_engine.layout.copies import Strided

UNWRITTEN = -1
"""The slot of an element that comes from no input, as in a tensor from `torch.empty`."""

_MOST_ELEMENTS = 1 << 24


class TooIntricate(Exception):
    """Following an operator would take an array about as large as its tensor."""


def along(vector: Ints, dim: int, ndim: int) -> Ints:
    return vector.reshape([-1 if axis == dim else 1 for axis in range(ndim)])


def constant(value: int, ndim: int) -> Ints:
    return np.full((1,) * ndim, value, np.int64)


def varying(term: Ints) -> set[int]:
    return {dim for dim, length in enumerate(term.shape) if length > 1}


def compact(term: NDArray[Any]) -> NDArray[Any]:
    """The same values, with length 1 in every dimension along which they do not vary."""
    for dim in varying(term):
        if (term == (first := term.take([0], dim))).all():
            term = first
    return term


def _affordable(*shapes: Sequence[int]) -> tuple[int, ...]:
    if prod(shape := np.broadcast_shapes(*shapes)) > _MOST_ELEMENTS:
        raise TooIntricate
    return shape


def coordinates(view: Strided, base: Strided) -> list[Ints]:
    """For each dimension of a dense tensor, where along it each element of a view of that tensor lies.

    For the view `[2:4].T` of a matrix with 3 columns, that is the rows `[[2, 3]]` and the columns `[[0], [1], [2]]`.
    """
    ndim = len(view.shape)
    _affordable([max(view.shape, default=1)])
    steps = [
        along(np.arange(count) * stride, dim, ndim) for dim, (count, stride) in enumerate(zip(*view[:2], strict=True))
    ]

    def digits(addresses: Ints) -> list[Ints]:
        return [compact(addresses // max(1, stride) % length) for length, stride in zip(*base[:2], strict=True)]

    by_dimension = list(zip(*map(digits, [constant(view.offset, ndim), *steps]), strict=True))
    if all(
        sum(int(part.max()) for part in parts) < length for parts, length in zip(by_dimension, base.shape, strict=True)
    ):
        return [np.asarray(sum(parts)) for parts in by_dimension]  # No step carries over into another dimension.
    _affordable(view.shape)
    return digits(sum(steps, constant(view.offset, ndim)))


@dataclass(frozen=True, eq=False)
class Geometry:
    """The first term gives each element's *slot*, which numbers its input. The others give its place in that input.

    It names no input, so all layers of a model share their geometries. No dimension has length 0.
    """

    shape: tuple[int, ...]
    terms: tuple[Ints, ...]

    @classmethod
    def of_input(cls, shape: tuple[int, ...], width: int) -> "Geometry":
        """`width` is the most dimensions that any input has."""
        ndim = len(shape)
        places = [along(np.arange(length), dim, ndim) for dim, length in enumerate(shape)]
        return cls(shape, (constant(0, ndim), *places, *[constant(0, ndim)] * (width - ndim)))

    @classmethod
    def unwritten(cls, shape: tuple[int, ...], width: int) -> "Geometry":
        return cls(shape, (constant(UNWRITTEN, len(shape)), *[constant(0, len(shape))] * width))

    @cached_property
    def slots(self) -> list[int]:
        """The distinct slots that the elements come from."""
        slots: list[int] = np.unique(self.terms[0]).tolist()
        return slots

    @cached_property
    def corner(self) -> tuple[int, ...]:
        """The place of the first element in its input."""
        return tuple(int(term.flat[0]) for term in self.terms[1:])

    @cached_property
    def pattern(self) -> str:
        """Equal for geometries that differ only in their corners and slots."""
        places = [term - first for term, first in zip(self.terms[1:], self.corner, strict=True)]
        return wire.digest(repr([self.shape, *(term.shape for term in places)]), *(term.tobytes() for term in places))

    def _with(self, shape: Iterable[int], terms: Iterable[Ints]) -> "Geometry":
        return Geometry(tuple(shape), tuple(map(compact, terms)))

    def viewed(self, view: Strided, base: Strided) -> "Geometry":
        """The geometry of `view`, given that `self` is the geometry of `base`."""
        places, zero = coordinates(view, base), constant(0, len(view.shape))

        def picked(term: Ints) -> Ints:
            index = [place if length > 1 else zero for place, length in zip(places, term.shape, strict=True)]
            return np.asarray(term[tuple(index)]).reshape(_affordable(zero.shape, *(part.shape for part in index)))

        return self._with(view.shape, map(picked, self.terms))

    def taken(self, dim: int, index: Ints) -> "Geometry":
        """With a one-dimensional `index`, as `index_select` gives it."""
        index = np.arange(self.shape[dim])[index]  # This raises for an index that is out of range.
        shape = (*self.shape[:dim], len(index), *self.shape[dim + 1 :])
        return self._with(shape, (term.take(index, dim) if term.shape[dim] > 1 else term for term in self.terms))

    def expanded(self, shape: tuple[int, ...]) -> "Geometry":
        return Geometry(shape, tuple(term[(None,) * (len(shape) - term.ndim)] for term in self.terms))

    def unsqueezed(self, dim: int) -> "Geometry":
        shape = (*self.shape[:dim], 1, *self.shape[dim:])
        return Geometry(shape, tuple(np.expand_dims(term, dim) for term in self.terms))

    def renumbered(self, first_slot: int) -> "Geometry":
        slots, *places = self.terms
        return Geometry(self.shape, (np.where(slots == UNWRITTEN, slots, slots + first_slot), *places))

    def stacked(self, input_dim: int, count: int) -> "Geometry":
        """Stack this geometry, shifted to `count` successive indices of `input_dim`, along a new first dimension."""
        terms = list(self.unsqueezed(0).terms)
        terms[1 + input_dim] = terms[1 + input_dim] + along(np.arange(count), 0, 1 + len(self.shape))
        return Geometry((count, *self.shape), tuple(terms))

    @classmethod
    def joined(cls, parts: Sequence["Geometry"], dim: int) -> "Geometry":
        """As `torch.cat` gives it. The parts' slots must be numbered alike."""

        def join(terms: Sequence[Ints]) -> Ints:
            if terms[0].shape[dim] == 1 and all(np.array_equal(terms[0], term) for term in terms[1:]):
                return terms[0]
            sides = np.broadcast_shapes(*((*term.shape[:dim], 1, *term.shape[dim + 1 :]) for term in terms))
            _affordable((*sides[:dim], shape[dim], *sides[dim + 1 :]))
            shapes = ((*sides[:dim], part.shape[dim], *sides[dim + 1 :]) for part in parts)
            return np.concatenate(list(map(np.broadcast_to, terms, shapes)), dim)

        first = parts[0]
        shape = (*first.shape[:dim], sum(part.shape[dim] for part in parts), *first.shape[dim + 1 :])
        return first._with(shape, map(join, zip(*(part.terms for part in parts), strict=True)))

    def overwritten(self, view: Strided, base: Strided, values: "Geometry") -> "Geometry":
        """The geometry of `base`, which is `self`, after `values` is written to `view`.

        The slots of `self` and `values` must be numbered alike.
        """
        places, zero = coordinates(view, base), constant(0, len(view.shape))
        if any(count > 1 and not stride for count, stride in zip(*view[:2], strict=True)):
            raise TooIntricate
        # A group is some dimensions of the base, and the view's dimensions that move along those and no others.
        groups: list[tuple[set[int], set[int]]] = []
        for dim, place in enumerate(places):
            of_base, of_view = {dim}, varying(place)
            for other in [group for group in groups if group[1] & of_view]:
                groups.remove(other)
                of_base, of_view = of_base | other[0], of_view | other[1]
            groups.append((of_base, of_view))
        partial = [g for g in groups if prod(self.shape[dim] for dim in g[0]) > prod(view.shape[dim] for dim in g[1])]

        def assigned(term: Ints, new: Ints, chosen: list[tuple[set[int], set[int]]]) -> Ints:
            dims = set[int]().union(*(of_base for of_base, _ in chosen))
            shape = _affordable([length if dim in dims else 1 for dim, length in enumerate(self.shape)])
            index, result = (
                [place if dim in dims else zero for dim, place in enumerate(places)],
                np.empty(shape, np.int64),
            )
            result[...] = term
            result[tuple(index)] = new if index else new.item()
            return result

        def written(number: int) -> Ints:
            term, new = self.terms[number], values.terms[number]
            moving = [group for group in groups if group[1] & varying(new)]
            if not any(group in partial for group in moving):
                # If the new term holds outside the view too, it need not be spelt out for every element.
                everywhere = compact(assigned(constant(0, term.ndim), new, moving))
                if np.array_equal(everywhere, term) or (number and self.slots == [UNWRITTEN]):
                    return everywhere
            return assigned(term, new, [g for g in groups if g in moving or g in partial or g[0] & varying(term)])

        return self._with(self.shape, map(written, range(len(self.terms))))
