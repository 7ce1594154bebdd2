"""The result of a dry run: the regions to ask for, and how to load each."""

import logging
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence, Set
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from torch import Tensor

from checkpoint_engine.engines.tracing.coverage import filled_count
from checkpoint_engine.engines.tracing.dry_run import Loadable, Offered, Recording, Untraceable, dry_run
from checkpoint_engine.engines.tracing.geometry import merged, spanned, within
from checkpoint_engine.engines.tracing.recorder import ParameterName, RecordedCopy
from checkpoint_engine.errors import MismatchError
from checkpoint_engine.layout import names as naming
from checkpoint_engine.layout.catalogue import Catalogue
from checkpoint_engine.layout.copies import Strided
from checkpoint_engine.layout.regions import Region
from checkpoint_engine.layout.wants import Want, fragment_mask
from checkpoint_engine.loaders.load_program import LoadProgram, Move

logger = logging.getLogger(__name__)


@dataclass
class ReplayedLayer:
    """A layer that plain copies alone fill."""

    tensors: dict[str, Tensor]  # The layer's stand-ins, by attribute.
    filled: set[str] = field(default_factory=set)  # The attributes that are written with no gaps.
    written: set[str] = field(default_factory=set)
    zeroed: list[tuple[str, Strided]] = field(default_factory=list)
    sources: list[int] = field(default_factory=list)  # The checkpoint's tensors that fill it.
    targets: dict[str, int] = field(default_factory=dict)  # The program's number for each tensor that it writes.


@dataclass(frozen=True)
class Trace:
    """How one worker loads one layout. Names are those that the loader knows the tensors by."""

    regions: list[tuple[int, Region]]
    program: LoadProgram  # The program's groups are the replayed layers, by their positions.
    replayed: dict[str, ReplayedLayer]  # In the model's order.
    for_loader: dict[int, Offered]  # Tensors that go whole, to the loader itself.
    loader_layers: set[str] | None  # The layers that the loader fills, or None if they are not known.
    # For a tensor, all that the loader must get in the same call.
    partners: dict[str, set[str]] = field(default_factory=dict)
    # The layers that the loader reaches into, and not only through their parameters' own loaders.
    reached_directly: Set[str] = frozenset()
    # For some of the loader's tensors, the region that is delivered in place of the whole. See `with_loader_slices`.
    slices: Mapping[str, Region] = field(default_factory=dict)

    @classmethod
    def all_whole(cls, offered: Sequence[Offered]) -> "Trace":
        for_loader = {tensor.number: tensor for tensor in offered}
        regions = [(tensor.number, Region.whole(tensor.shape)) for tensor in offered]
        return cls(regions, LoadProgram([], [], list(for_loader)), {}, for_loader, None)

    @classmethod
    def of_loader_alone(cls, recording: Recording, offered: Sequence[Offered]) -> "Trace":
        """All tensors go whole to the loader."""
        return replace(cls.all_whole(offered), partners=_partners(recording, offered))

    @classmethod
    def of(
        cls,
        recording: Recording,
        offered: Sequence[Offered],
        replayable: Callable[[ParameterName], bool],
        ignored: Set[str],
    ) -> "Trace":
        """The trace of a recording, without the writes to the `ignored` layers."""
        copies: defaultdict[int, list[RecordedCopy]] = defaultdict(list)
        for copy in recording.recorder.copies:
            if copy.target.layer not in ignored:
                copies[copy.source.tensor].append(copy)
        opaque, layers = _opaque(recording, offered, copies, replayable)
        whole = cls.all_whole([tensor for tensor in offered if tensor.number in opaque])
        regions, moves, targets = whole.regions, [], dict[ParameterName, int]()
        for number, _, shape, _ in offered:
            if number in opaque or number not in copies:
                continue
            homes = merged(spanned(copy.view, shape) for copy in copies[number])
            regions += [(number, region) for region in set(homes.values())]
            for source, view, target, into in copies[number]:
                region, place = homes[spanned(view, shape)], targets.setdefault(target, len(targets))
                cast = None if source.cast is recording.targets[target].dtype else source.cast
                moves.append(Move(number, region, within(view, shape, region), place, into, source.bits, cast))
        replayed = _replayed(recording, targets)
        positions = {name: position for position, name in enumerate(replayed)}
        program = LoadProgram(moves, [positions[target.layer] for target in targets], list(whole.for_loader))
        return cls(regions, program, replayed, whole.for_loader, layers - ignored, _partners(recording, offered))


def replay_of(
    loadable: Loadable,
    recording: Recording,
    offered: Sequence[Offered],
    replayable: Callable[[ParameterName], bool],
    ignored: Set[str] = frozenset(),
) -> Trace:
    """A trace that leaves the loader enough tensors to make it do all that the replay does not."""
    trace = Trace.of(recording, offered, replayable, ignored)
    if len(trace.for_loader) == len(offered) or _loader_does_the_rest(loadable, recording, trace, ignored):
        return trace
    if recording.effects and trace.replayed:
        # Many effects need only that the loader runs at all, for which the smallest layer is enough.
        smallest = min(trace.replayed.values(), key=lambda layer: sum(t.numel() for t in layer.tensors.values()))
        for more in ({*smallest.sources}, {*smallest.sources, *recording.at_assignments}):
            trace = Trace.of(recording._replace(opaque=recording.opaque | more), offered, replayable, ignored)
            if _loader_does_the_rest(loadable, recording, trace, ignored):
                return trace
    logger.warning("the model's loader does more with its tensors than copy them: all are taken whole")
    return Trace.of_loader_alone(recording, offered)


def _loader_does_the_rest(loadable: Loadable, whole: Recording, trace: Trace, ignored: Set[str]) -> bool:
    """Whether a second dry run, on only the tensors left to the loader, does all that the replay does not.

    A loader may, say, zero a layer's padding on seeing a tensor that it does not read.
    """
    due = {target: views for target, views in whole.recorder.written.items() if target.layer not in trace.replayed}
    if not trace.for_loader:
        return {target.layer for target in due} <= ignored and not (whole.effects and trace.regions)
    try:
        part = dry_run(loadable, list(trace.for_loader.values()))
    except (Untraceable, MismatchError):
        return False
    done = part.recorder.written
    differing = {target.layer for target in {*due, *done} if due.get(target, set()) != done.get(target, set())}
    uncomputed = whole.recorder.computed_layers - part.recorder.computed_layers
    return differing | uncomputed <= ignored and whole.effects <= part.effects


def with_loader_slices(trace: Trace, recording: Recording) -> Trace:
    """Ask only for what the loader reads of a tensor that it merely copies into a layer that cannot be replayed.

    The loader still needs such a tensor in its whole shape, which `widened` restores.
    """
    spans, in_doubt = defaultdict[int, set[Region]](set), set(recording.opaque)
    for source, view, target, _ in recording.recorder.copies:
        if tensor := trace.for_loader.get(source.tensor):
            spans[tensor.number].add(spanned(view, tensor.shape))
            if target.layer in recording.recorder.asked_layers:
                in_doubt.add(tensor.number)
    read = {number: Region.around(list(spans[number])) for number in spans.keys() - in_doubt}
    slices = {
        trace.for_loader[n].name: region for n, region in read.items() if region.size != trace.for_loader[n].shape
    }
    return replace(trace, regions=[(n, read.get(n, region)) for n, region in trace.regions], slices=slices)


def widened(part: Tensor, region: Region, shape: Sequence[int]) -> Tensor:
    """A tensor of this shape, with values only in the region."""
    whole = part.new_empty(tuple(shape))
    whole[region.slices].copy_(part)
    return whole


def demands_of(catalogue: Catalogue, traces: Sequence[Trace]) -> tuple[Want, bytes]:
    """What a worker with these traces wants, and the mask of the tensors that it can take in fragments."""
    want = Want.of_regions(catalogue, (region for trace in traces for region in trace.regions))
    return want, fragment_mask(catalogue, (tensor for trace in traces for tensor in trace.program.assembled))


class CheckedTrace(NamedTuple):
    """The trace of a checkpoint that fits the model, and the parameters that it leaves out."""

    trace: Trace
    missing: list[str]  # Parameters that keep all or part of their old values.
    is_checked: bool = True  # False if the loader could not be traced, and so nothing is known to be missing.
    unfilled_buffers: Sequence[str] = ()
    loaded_stacks: Set[str] = frozenset()  # The layers in which a stack of experts is written.

    def fills_all(self, is_subset: bool) -> bool | None:
        """Whether the checkpoint overwrites every parameter, or None if that is not known."""
        return False if is_subset or self.missing else self.is_checked or None

    @classmethod
    def untraced(cls, offered: Sequence[Offered], error: Untraceable) -> "CheckedTrace":
        logger.warning("the model's loader cannot be traced (%s): all tensors are taken whole, and unchecked", error)
        return cls(Trace.all_whole(offered), [], is_checked=False)


def _opaque(
    recording: Recording,
    offered: Sequence[Offered],
    copies: Mapping[int, list[RecordedCopy]],
    replayable: Callable[[ParameterName], bool],
) -> tuple[set[int], set[str]]:
    """The tensors and layers that are left to the loader. A layer and the tensors that fill it are left together."""
    recorder = recording.recorder
    layers = set(recorder.computed_layers)
    for target in recorder.written:  # Writes that overlap would have to be replayed in order.
        if not replayable(target) or filled_count(recording, target) > recording.targets[target].numel():
            layers.add(target.layer)
    tensors = set(recording.opaque)
    if not (tensors or layers):
        return tensors, layers
    bundle = dict(zip((t.number for t in offered), naming.bundles([t.name for t in offered]).tolist(), strict=True))
    layers_of = {number: {copy.target.layer for copy in listed} for number, listed in copies.items()}
    count = -1
    while count != len(tensors) + len(layers):
        count = len(tensors) + len(layers)
        tensors |= {number for number, filled in layers_of.items() if not filled.isdisjoint(layers)}
        bundles = {bundle[number] for number in tensors}
        tensors |= {number for number in bundle if bundle[number] in bundles}
        layers.update(*(layers_of.get(number, ()) for number in tensors))
    return tensors, layers


def _partners(recording: Recording, offered: Sequence[Offered]) -> dict[str, set[str]]:
    names, partners = {tensor.number: tensor.name for tensor in offered}, dict[str, set[str]]()
    for numbers in recording.recorder.combined:
        group = {name for number in numbers for name in partners.get(names[number], [names[number]])}
        partners.update(dict.fromkeys(group, group))
    return partners


def _replayed(recording: Recording, targets: Mapping[ParameterName, int]) -> dict[str, ReplayedLayer]:
    layers = {target.layer: ReplayedLayer({}) for target in recording.targets if target in targets}
    for target, number in targets.items():
        layers[target.layer].targets[target.attribute] = number
    for target, tensor in recording.targets.items():
        if layer := layers.get(target.layer):
            layer.tensors[target.attribute] = tensor.data
            if count := filled_count(recording, target):
                layer.written.add(target.attribute)
            if count == tensor.numel():
                layer.filled.add(target.attribute)
    for copy in recording.recorder.copies:
        if layer := layers.get(copy.target.layer):
            layer.sources.append(copy.source.tensor)
    for target, view in recording.recorder.zeroed:
        if layer := layers.get(target.layer):
            layer.zeroed.append((target.attribute, view))
    return layers
