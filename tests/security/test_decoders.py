"""Whatever the bytes, a decoder gives a sound value or our own error."""

import json
from contextlib import closing, suppress
from pathlib import Path

import numpy as np
import pytest
import safetensors
import safetensors.numpy
import torch
import zstandard
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import save

from checkpoint_engine import errors
from checkpoint_engine.base import wire
from checkpoint_engine.cluster import messages as control
from checkpoint_engine.devices.cpu import CpuDevice
from checkpoint_engine.devices.host import new_memfd
from checkpoint_engine.layout import dtypes
from checkpoint_engine.layout.catalogue import Catalogue
from checkpoint_engine.layout.demand import demand
from checkpoint_engine.layout.holdings import Holdings, Kind
from checkpoint_engine.layout.layout import join
from checkpoint_engine.layout.plan import direct_plan
from checkpoint_engine.layout.table import Table
from checkpoint_engine.layout.wants import Want
from checkpoint_engine.sources.files.safetensors_file import read_index
from checkpoint_engine.sources.files.stored import OpenFile
from checkpoint_engine.transports.buckets import Views
from checkpoint_engine.transports.checks import Checks, encode_checks, labelled
from checkpoint_engine.transports.ring import messages as ring
from checkpoint_engine.update import messages

JSON = st.recursive(
    st.none() | st.booleans() | st.integers(-2, 1 << 65) | st.floats() | st.text(max_size=3),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=2), inner, max_size=2),
    max_leaves=4,
)


@st.composite
def damaged(draw, data):
    data = bytearray(data)
    for _ in range(draw(st.integers(0, 2))):
        data[draw(st.integers(0, len(data) - 1))] = draw(st.sampled_from(b'0129-"[,e \x00\x01\x80\xff'))
    return bytes(data[: draw(st.sampled_from([None] * 8 + [-1, 9]))])


@st.composite
def altered(draw, document):
    """One value, at any depth, replaced by any other."""
    if not isinstance(document, dict | list) or not document or draw(st.integers(0, 5)) == 0:
        return draw(JSON)
    key = draw(st.sampled_from(list(document) if isinstance(document, dict) else range(len(document))))
    copy = document.copy()
    copy[key] = draw(altered(document[key]))
    return copy


FILE = save({"a": torch.ones(2, 3), "b": torch.ones(4, dtype=torch.uint8), "c": torch.ones(0)}, {"k": "v"})
DATA_AT = 8 + int.from_bytes(FILE[:8], "little")


def with_header(header):
    text = json.dumps(header).encode()
    return len(text).to_bytes(8, "little") + text + FILE[DATA_AT:]


@pytest.mark.slow
@settings(max_examples=600)
@given(damaged(FILE) | altered(json.loads(FILE[8:DATA_AT])).map(with_header))
def test_headers_are_read_as_the_safetensors_library_reads_them(data):
    with open(new_memfd("file"), "wb") as memory:
        memory.write(data)
        memory.flush()
        with closing(OpenFile(Path(f"/proc/self/fd/{memory.fileno()}"))) as file:
            try:
                ours = {
                    t.name: (dtypes.NAMES[t.kind.dtype], t.kind.shape, data[t.offset_bytes :][: t.nbytes])
                    for t in read_index(file).tensors
                }
            except errors.SourceError:
                ours = None
    try:
        theirs = {name: (t["dtype"], tuple(t["shape"]), bytes(t["data"])) for name, t in safetensors.deserialize(data)}
    except safetensors.SafetensorError:
        theirs = None
    # An empty tensor can have any length at all, and there ours is the stricter.
    assert ours == theirs or (ours is None and any(n >= 1 << 56 for _, shape, _ in theirs.values() for n in shape))


FAILURE = errors.Failure(1, "worker", "error", "open", "cause")
SAMPLES = [
    (ring.Opened, ring.Opened(lacking=[1], inbox="0" * 8)),
    (ring.Filled, ring.Filled(index=3)),
    (messages.Failed, messages.Failed(failure=FAILURE)),
    (messages.Abort, messages.Abort(failures=(FAILURE,), workers={0: "complete"})),
    (control.TO_REFEREE, control.Offer(call=1, round=2, topic="t", body="{}")),
    (control.TO_RANK, control.Verdict(call=1, failures=(FAILURE,), workers={}, fatal=False)),
]


@pytest.mark.parametrize(("adapter", "message"), SAMPLES)
@given(st.data())
def test_messages(adapter, message, data):
    assert wire.decode(adapter, message.encode()) == message
    raw = data.draw(damaged(message.encode()) | altered(json.loads(message.encode())).map(json.dumps))
    with suppress(errors.ProtocolError):
        decoded = wire.decode(adapter, raw)
        assert wire.decode(adapter, decoded.encode()) == decoded


HOLDINGS = Holdings(segments=1)
for number, shape in enumerate([(2, 3), (), (0, 4), (5,)]):
    HOLDINGS.add(f"t{number}", HOLDINGS.number(Kind.whole(dtypes.CODE[torch.float32], shape)), 0, 64 * number)
LAYOUT = join("key", [HOLDINGS])
CATALOGUE = LAYOUT.catalogue
DEMAND = demand(LAYOUT, {(0,): b""}, 0)
PLAN = direct_plan(DEMAND, 100, 1000)
MEMORY = torch.zeros(256, dtype=torch.uint8)


def use_table(blob):
    views = Views("key", CATALOGUE, Table.decode(blob, CATALOGUE))
    bucket_at = views.over({0: MEMORY}, CpuDevice())
    for _, tensor in (pair for index in range(len(views.table.bounds) - 1) for pair in bucket_at(index).weights()):
        assert not tensor.numel() or 0 <= tensor.data_ptr() - MEMORY.data_ptr() <= len(MEMORY) - tensor.nbytes


def use_checks(blob):
    with pytest.raises(errors.VerificationError):
        Checks(blob, CATALOGUE, PLAN.table).verify(0, lambda number: MEMORY, CpuDevice())


def use_holdings(blob):
    with suppress(errors.SourceError):
        assert (join("key", [Holdings.decode(blob)]).pieces.nbytes > 0).all()


def use_want(blob):
    fragments = demand(LAYOUT, {(0,): zstandard.compress(blob)}, 0).fragments
    assert CATALOGUE.holds(fragments.tensor, fragments.start, fragments.size)


def use_catalogue(blob):
    assert Catalogue.decode(blob).total_bytes >= 0


@pytest.mark.slow
@pytest.mark.parametrize(
    ("blob", "use"),
    [
        (PLAN.table.encoded, use_table),
        (encode_checks(DEMAND, PLAN, [labelled(DEMAND.fragments, np.zeros(3, np.int64))]), use_checks),
        (HOLDINGS.encode(), use_holdings),
        (zstandard.decompress(Want.everything(CATALOGUE).encoded), use_want),
        (CATALOGUE.encoded, use_catalogue),
    ],
    ids=["table", "checks", "holdings", "want", "catalogue"],
)
@settings(max_examples=400)
@given(st.data())
def test_tables(blob, use, data):
    use(blob)
    columns_at = 8 + int.from_bytes(blob[:8], "little")
    with suppress(errors.ProtocolError):
        use(data.draw(damaged(blob) | damaged(blob[columns_at:]).map(blob[:columns_at].__add__)))


@pytest.mark.parametrize("dtype", [np.int64, np.float32])
def test_a_table_with_a_column_too_many_is_refused(dtype):
    blob = safetensors.numpy.save({**safetensors.numpy.load(PLAN.table.encoded), "extra": np.zeros(1, dtype)})
    with pytest.raises(errors.ProtocolError, match="wrong columns"):
        Table.decode(blob, CATALOGUE)
