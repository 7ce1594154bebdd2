"""Random shapes, and random ways to cut them into regions."""

from hypothesis import strategies as st

SHAPES = st.lists(st.sampled_from([0, 1, 1, 2, 3, 7, 16, 45]), max_size=3).map(tuple)


def cut(rng, shape, parts):
    """A random tiling, as (start, size) pairs."""
    boxes = [((0,) * len(shape), tuple(shape))]
    for _ in range(parts - 1 if shape else 0):
        start, size = boxes.pop(rng.randrange(len(boxes)))
        dim = rng.randrange(len(shape))
        at = rng.randint(0, size[dim])
        boxes.append((start, (*size[:dim], at, *size[dim + 1 :])))
        boxes.append(
            ((*start[:dim], start[dim] + at, *start[dim + 1 :]), (*size[:dim], size[dim] - at, *size[dim + 1 :]))
        )
    return boxes


def region(tensor, start, size):
    return tensor[tuple(slice(low, low + count) for low, count in zip(start, size, strict=True))]
