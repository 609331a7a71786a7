"""Makes the backward pass of a traced step read fresh copies of the activations that are dropped.

Only ops without state are copied, on the inputs that they had, so every value comes out the same
up to rounding. No layer is called again. The copies wait for the gradient that reaches their
segment. A layer's moments are small and are kept, so the copies take no sums.
"""

import bisect
import collections
import dataclasses
import itertools
from collections.abc import Iterator

import tensorflow as tf

from keras_syncbn._compat import graphs, tf_internals
from keras_syncbn._recomputing import cuts, remainders, selections
from keras_syncbn._recomputing.activations import Activation, ForwardPass, storage, value_inputs
from keras_syncbn._recomputing.savings import Sizes

# The backward pass may use the copies of this many segments at a time.
_MOST_OPEN_VISITS = 3


@tf.RegisterGradient("KerasSyncbnRecomputed")
def _gradient_of_copy(
    _: tf.Operation, upstream: tf.Tensor, _unread: None
) -> list[tf.Tensor | None]:
    """If the whole step is differentiated later, a copy passes its gradient to the original."""
    return [None, upstream]


def _linked(copy: tf.Tensor, original: tf.Tensor) -> tf.Tensor:
    """Returns the copy, with a link to its original that a second-order gradient can follow.

    No op reads the linked original, so Grappler and XLA drop it and it holds no memory.
    """
    if copy.graph is not original.graph:
        return copy
    with copy.graph.gradient_override_map({"IdentityN": "KerasSyncbnRecomputed"}):
        return tf.identity_n([copy, original])[0]


@dataclasses.dataclass
class _Visit:
    """One stay of the backward pass in a segment, for which the segment is computed again."""

    start: int  # the place, among the later ops, of the first one that needs the copies
    segment: int
    # These are the ops that are to read a copy, each with the input's place and its tensor.
    reads: list[tuple[tf.Operation, int, tf.Tensor]] = dataclasses.field(default_factory=list)


class Rewriter:
    """Rewrites one forward pass, given its `operations` and the `later` ones that follow it.

    The gradient of a branch runs long after the branch, so `of_branch` drops the last segment too.
    """

    def __init__(
        self,
        operations: list[tf.Operation],
        later: list[tf.Operation],
        for_xla: bool,
        of_branch: bool = False,
    ) -> None:
        self._forward, self._later, self._for_xla = ForwardPass(operations, later), later, for_xla
        self._of_branch = of_branch
        self._gate: list[tf.Operation] = []
        self._cuts = cuts.choose(self._forward) + [len(operations)] * of_branch
        self._places = {operation: place for place, operation in enumerate(later)}
        reads = [(op, tensor) for op in later for _, tensor in value_inputs(op)]
        self._comparisons = selections.comparisons(filter(selections.selects, operations), reads)
        halves = [op for op in later if op.type.endswith(("BackpropInput", "BackpropFilter"))]
        # For the gradient of a convolution's filter, this has that of its input.
        self._siblings = {
            second: first
            for first, second in itertools.pairwise(halves)
            if first.type.endswith("Input")
            and second.type.endswith("Filter")
            and first.inputs[2] is second.inputs[2]
        }

    def rewrite(self) -> Sizes | None:
        """Adds the copies and points the backward pass at them, if there is one."""
        if not self._later:
            return None
        forward, visits = self._forward, self._visits()
        dropped = sum(a.size for a in forward.activations.values() if a.needed and self._drops(a))
        sizes = Sizes(
            dropped,
            remainders.in_functions(forward, self._later),
            remainders.in_backward_pass(forward, self._later),
        )
        waits = [
            self._made_between(a.start, b.start) for a, b in zip([_Visit(0, 0), *visits], visits)
        ]
        last_read = max((self._places[op] for v in visits for op, _, _ in v.reads), default=0)
        for visit, tensors in zip(visits, waits):
            self._recompute(visit, tensors, last_read)
        # Nothing in the backward pass waits for a filter's gradient, so it could run late and
        # hold a large activation until then. The gradient of the input is made to wait for it.
        for of_filter, of_input in self._siblings.items() if visits and not self._for_xla else ():
            if of_filter.outputs[0].consumers():
                graphs.run_after(of_input, [of_filter])
        return sizes

    def _segment_if_dropped(self, tensor: tf.Tensor) -> int | None:
        """Returns the segment that makes this tensor and then drops it, or None if it is kept."""
        activation = self._forward.activation_of(tensor)
        if activation is None or not self._drops(activation):
            return None
        return bisect.bisect(self._cuts, activation.made_at)

    def _drops(self, activation: Activation) -> bool:
        segment = bisect.bisect(self._cuts, activation.made_at)
        return segment < len(self._cuts) and activation.last_read < self._cuts[segment]

    def _is_repeated(self, tensor: tf.Tensor, segment: int) -> bool:
        """Whether the copies of a segment read a copy of this tensor.

        A selection from a copy is made again even if it is kept, as it may be compared with it.
        """
        if self._segment_if_dropped(tensor) is not None:
            return True
        source = storage(tensor).op
        if not selections.selects(source) or self._segment_of(source) != segment:
            return False
        repeatable = tensor.dtype.is_floating and not graphs.is_stateful(source)
        return repeatable and any(self._is_repeated(given, segment) for given in source.inputs)

    def _segment_of(self, operation: tf.Operation) -> int:
        return bisect.bisect(self._cuts, self._forward.places.get(operation, -1))

    def _segment_to_read(self, reader: tf.Operation, tensor: tf.Tensor) -> int | None:
        """Returns the segment whose copy an op of the backward pass reads, or else None."""
        if tensor.op in self._places:
            return None
        if selection := self._comparisons.get(reader):
            segment = self._segment_of(selection)
            if self._is_repeated(tensor, segment):
                return self._segment_if_dropped(tensor) or segment
        return self._segment_if_dropped(tensor)

    def _visits(self) -> list[_Visit]:
        """Groups the reads of dropped activations into visits, in the order of the backward pass.

        Parallel branches make that pass go to and fro between neighbouring segments, and those
        should not be computed again each time. So a visit stays open until the pass has turned to
        several other segments. A read after that, as by a second tape, starts a new visit.
        """
        visits: list[_Visit] = []
        open_visits: collections.OrderedDict[int, _Visit] = collections.OrderedDict()
        for operation, index, tensor, segment in self._reads_of_copies():
            if segment not in open_visits:
                # The two gradients of a convolution run together, so the earlier one counts.
                first_reader = self._siblings.get(operation, operation)
                visits.append(_Visit(self._places[first_reader], segment))
                open_visits[segment] = visits[-1]
            open_visits[segment].reads.append((operation, index, tensor))
            open_visits.move_to_end(segment)
            if len(open_visits) > _MOST_OPEN_VISITS:
                open_visits.popitem(last=False)
        return visits

    def _reads_of_copies(self) -> Iterator[tuple[tf.Operation, int, tf.Tensor, int]]:
        """Yields each later op that needs a copy, with the input's place, tensor and segment."""
        for operation in self._later:
            for index, tensor in value_inputs(operation):
                if (segment := self._segment_to_read(operation, tensor)) is not None:
                    yield operation, index, tensor, segment

    def _made_between(self, start: int, end: int) -> list[tf.Tensor]:
        """Returns the gradients that are made between two places, and that are read after them."""
        found = {}
        # oneDNN merges a bias's gradient with the filter's, which may read the copies themselves.
        for operation in (op for op in self._later[start:end] if op.type != "BiasAddGrad"):
            for output in operation.outputs:
                made_here = storage(output).op in self._places
                if made_here and output.dtype.is_floating and self._readers(output, end):
                    found[output.name] = output
        return list(found.values())

    def _readers(self, tensor: tf.Tensor, start: int) -> list[tuple[tf.Operation, int]]:
        """Returns the ops from `start` on that read the tensor, each with the input's place."""
        later = (op for op in tensor.consumers() if self._places.get(op, -1) >= start)
        return [(op, i) for op in later for i, given in value_inputs(op) if given is tensor]

    def _recompute(self, visit: _Visit, waited_for: list[tf.Tensor], last_read: int) -> None:
        """Adds the copies for one visit, which start once the `waited_for` gradients are there."""
        wanted = {tensor.name: tensor for _, _, tensor in visit.reads}
        dropped, kept = self._sources(list(wanted.values()), visit.segment)
        copies, gate = self._held_back(kept, waited_for, visit.start)
        for tensor in dropped:
            if tensor.name not in copies:
                copies |= self._copy(tensor, copies, gate, visit.segment)
        if gate:
            # The backward pass waits in turn, or its tensors would pile up beside the copies.
            done = [
                storage(copies[t.name]).op
                for op, _, t in visit.reads
                if op.type.endswith("BackpropFilter")
            ]
            for tensor in waited_for:
                for reader, _ in self._readers(tensor, visit.start):
                    # The optimizer need not wait. It frees the gradients of the weights.
                    if self._places[reader] <= last_read:
                        graphs.run_after(reader, done)
        originals = {t.name: op.inputs[i] if self._of_branch else t for op, i, t in visit.reads}
        linked = {name: _linked(copies[name], tensor) for name, tensor in originals.items()}
        for operation, index, tensor in visit.reads:
            graphs.replace_input(operation, index, linked[tensor.name])

    def _copy(
        self,
        tensor: tf.Tensor,
        copies: dict[str, tf.Tensor],
        gate: list[tf.Operation],
        segment: int,
    ) -> dict[str, tf.Tensor]:
        """Repeats the op behind a tensor, and returns the copies of its dropped outputs."""
        operation = tensor.op
        sources = self._forward.sources_of(tensor)
        inputs = [copies.get(given.name, given) for given in sources]
        if operation.type == "IdentityN":
            return {tensor.name: inputs[0]}
        is_first = not any(given.name in copies for given in sources)
        with tf.control_dependencies(gate if is_first else []):
            outputs = zip(operation.outputs, graphs.copy_operation(operation, inputs).outputs)
        return {old.name: new for old, new in outputs if self._is_repeated(old, segment)}

    def _sources(
        self, wanted: list[tf.Tensor], segment: int
    ) -> tuple[list[tf.Tensor], list[tf.Tensor]]:
        """Returns the dropped tensors that these come from, in their order, and the kept ones."""
        dropped, kept, waiting = {}, {}, list(wanted)
        while waiting:
            tensor = waiting.pop()
            if not self._is_repeated(tensor, segment):
                kept[tensor.name] = tensor
            elif tensor.name not in dropped:
                dropped[tensor.name] = tensor
                waiting += self._forward.sources_of(tensor)
        in_order = sorted(dropped.values(), key=lambda tensor: self._forward.places[tensor.op])
        return in_order, list(kept.values())

    def _held_back(
        self, kept: list[tf.Tensor], waited_for: list[tf.Tensor], start: int
    ) -> tuple[dict[str, tf.Tensor], list[tf.Operation]]:
        """Keeps the copies from running before the backward pass needs them.

        Returns what they must read in place of the kept tensors, and the ops that they wait for.
        """
        if not self._for_xla:
            self._gate = [tf.group(self._gate, [storage(tensor).op for tensor in waited_for])]
            return {}, self._gate
        # XLA ignores control dependencies, and would merge the copies with their originals.
        kept = [tensor for tensor in kept if tensor.dtype.is_floating and tensor.op.type != "Const"]
        readers = [self._readers(tensor, start) for tensor in waited_for]
        passed = tf_internals.optimization_barrier(*kept, *waited_for) if kept else []
        for tensor, original in zip(passed, kept + waited_for):
            tensor.set_shape(original.shape)
        for tensor, reads in zip(passed[len(kept) :], readers):
            for operation, index in reads:
                graphs.replace_input(operation, index, tensor)
        return {tensor.name: new for tensor, new in zip(kept, passed)}, []
