"""Makes a loss in one piece of a batch count as it does in the whole batch.

The optimizers and the logs take the mean of the pieces by their rows. That is right for a loss that
averages over rows, and for a regularizer. Any other loss has a `Need` for something from the whole
batch. The piece records what that takes, and reads the answer from variables. The driver collects
the records of all pieces in a first pass, and has each need answered before the pass that trains.
"""

import itertools
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple, Protocol

import tensorflow as tf

from keras_syncbn import _collectives, _compat, _replicas, _rows, _step
from keras_syncbn._compat import Nest, tf_internals
from keras_syncbn._layer.gradients import with_gradient
from keras_syncbn._losses import gathering, trial
from keras_syncbn._losses.calls import Arguments, LossCall, Result, name_of
from keras_syncbn._sizes import sum_of_product
from keras_syncbn._statistics.moments import work_dtype

_OTHER_TENSOR = (
    "it reads {} of one piece, which is not among its arguments. Compute that inside the loss"
)


class Need(Protocol):
    """One place in the step that needs the whole batch. A replica is named by its local place."""

    told: "_Told"

    def join(self, replica: int, records: list[Nest], rows: list[int]) -> Nest:
        """Returns one replica's record for the batch, from those of its pieces with these rows."""

    def solve(self, record: Nest) -> Nest:
        """Is called by each replica with that record, and returns the answer."""

    def tell(self, replica: int, answer: Nest, piece: int) -> None:
        """Sets the variables that a replica is about to read in a piece."""


def corrected(call: LossCall, result: Result) -> Result:
    """Scales a loss that treats each row alone, so that its mean by rows is the whole batch's."""
    if (piece := _step.current().piece) is None:
        return result
    value = result.value
    if call.loss.reduction == "sum":
        factor = 1 / piece.share
    elif (own := _own_count(call, result)) is None:
        return result
    else:
        total = _recorded(piece, call, own, _Count).total()
        factor = tf.math.divide_no_nan(_collectives.sum_on_host(own), total * piece.share)
    return result._replace(value=tf.math.multiply_no_nan(value, tf.cast(factor, value.dtype)))


def _own_count(call: LossCall, result: Result) -> tf.Tensor | None:
    """Returns what a mean divides by, unless that is sure to go with the batch's rows."""
    if not call.averages or len(result.terms) > 1:
        return None
    if result.terms[0]:
        return sum_of_product(result.terms[0])
    outputs = [part for part in tf.nest.flatten(call.arguments.y_pred) if _rows.has_rows(part)][:1]
    if not outputs or is_data(call.arguments.y_true):
        return None
    if _compat.graphs.may_select_rows(outputs[0]):
        return tf.cast(tf.size(outputs[0]), tf.float32)
    return None


def is_data(argument: Nest) -> bool:
    """Whether a loss's argument is one of the dense tensors that the step was given."""
    size = _step.current().size
    return isinstance(argument, tf.Tensor) and size is not None and size.is_among_data(argument)


def stand_in(
    piece: _step.Piece,
    call: LossCall,
    take_part: Callable[[LossCall], Result],
    refuse: Callable[[str], str],
    has_rows_of_data: bool,
) -> Result:
    """Returns the whole batch's loss, with a gradient that is this piece's part of the whole one.

    `take_part` takes the loss on all of one replica's rows, and returns a value and counts whose
    sums over the replicas are the whole's. `refuse` makes an error's message of its cause.
    """
    if call.loss.reduction in ("none", None):
        raise ValueError(refuse("it is not reduced. Give it a reduction"))
    tensors, pack = taken_apart(call.arguments)
    need = _recorded(piece, call, tensors, lambda: _WholeLoss(refuse, has_rows_of_data))
    is_trained = tf_internals.tape_is_recording()
    need.take_part = lambda whole: _with_counts(take_part, call.on(pack(whole)))
    need.terms = trial.of(call).terms
    need.sources = [
        place
        for place, tensor in enumerate(tensors)
        if is_trained
        and isinstance(tensor, tf.Tensor)
        and tensor.dtype.is_floating
        and not is_data(tensor)
    ]
    if tf.executing_eagerly():
        need.first_serial = piece.kept.first_serial
    elif name := trial.of(call).other_tensor:
        raise ValueError(refuse(_OTHER_TENSOR.format(f"the tensor '{name}'")))
    if not (tf.executing_eagerly() and need.weights):
        need.weights = trial.of(call).weights if is_trained else []
    if any(
        isinstance(t, tf.RaggedTensor | tf.SparseTensor)
        for t in tf.nest.flatten(call.arguments.y_pred)
    ):
        raise ValueError(refuse("its outputs are ragged or sparse. Make them dense"))
    first_output = tf.nest.flatten(call.arguments.y_pred)[0]
    dtype = tf.as_dtype(getattr(call.loss, "dtype", first_output.dtype))
    # An accumulation counts the batch by what its loss divides by, of which each piece has a share.
    terms = [[need.told.read(("count", n), piece.share) * piece.share] for n in range(need.terms)]
    return Result(need.read(tensors, dtype, piece.share), terms, tf.TensorShape(()), False)


def _with_counts(take_part: Callable[[LossCall], Result], call: LossCall) -> list[tf.Tensor]:
    """Returns a replica's part of the loss, and then of what each of its terms divides by."""
    result, rows = take_part(call), _compat.tensors.count_rows(call.arguments.y_pred, 1.0)
    return [result.value, *(sum_of_product(term or [rows]) for term in result.terms)]


def is_for_whole_loss(need: Need) -> bool:
    return isinstance(need, _WholeLoss)


def _recorded(piece: _step.Piece, call: LossCall, record: Nest, make: Callable[[], Any]) -> Any:
    """Leaves a record for the driver. Returns the need at this place in the step."""
    if not tf.executing_eagerly() and tf.compat.v1.get_default_graph() is not piece.graph:
        raise ValueError(
            f"The loss '{name_of(call.loss)}' needs the whole batch, or the number of its unmasked "
            "positions. With `micro_batch_size` it cannot get that in a branch, a loop or a "
            "`tf.function` of the step's own. Call it outside."
        )
    records = piece.records.setdefault(_replicas.local_replica(), [])
    if len(records) == len(piece.kept.needs):
        piece.kept.needs.append(make())
    records.append(record)
    return piece.kept.needs[len(records) - 1]


def taken_apart(arguments: Arguments) -> tuple[list[Any], Callable[[list[Any]], Arguments]]:
    """Returns a loss's tensors with their masks and logits, and how to put others there."""
    parts = tf.nest.flatten(arguments)
    parts = [
        part if part is None or tf.is_tensor(part) else tf.convert_to_tensor(part) for part in parts
    ]
    marks = list(map(_compat.tensors.marks_of, parts))
    structure = tf.nest.map_structure(lambda part: None, arguments)
    names, count = [list(each) for each in marks], len(parts)

    def pack(tensors: list[Any]) -> Arguments:
        marked = iter(tensors[count:])
        for tensor, own in zip(tensors, names):
            _compat.tensors.set_marks(tensor, {name: next(marked) for name in own})
        return tf.nest.pack_sequence_as(structure, tensors[:count])

    return parts + [mark for each in marks for mark in each.values()], pack


class _Told:
    """Variables of any shape on each replica's device. One that was told nothing holds a 0."""

    def __init__(self) -> None:
        self._variables: dict[tuple[int, object], tf.Variable] = {}

    def read(self, key: object, like: tf.Tensor) -> tf.Tensor:
        """Returns the calling replica's value with the shape of a tensor, in 32 bits at least."""
        if (name := (_replicas.local_replica(), key)) not in self._variables:
            self._make(*name, work_dtype(like.dtype).as_numpy_dtype(0))
        return tf.ensure_shape(tf.broadcast_to(self._variables[name], tf.shape(like)), like.shape)

    def set(self, replica: int, key: object, value: tf.Tensor | None) -> None:
        if (variable := self._variables.get((replica, key))) is not None:
            variable.assign(
                0 if value is None else tf.cast(value, variable.dtype), read_value=False
            )
        elif value is not None:
            self._make(replica, key, value)

    def _make(self, replica: int, key: object, value: object) -> None:
        made = _compat.replica_threads.own_variable(value, "told", any_shape=True)
        self._variables[replica, key] = made

    def handles(self) -> list[tf.Tensor]:
        return [variable.handle for variable in self._variables.values()]

    def forget(self) -> None:
        for variable in self._variables.values():
            variable.assign(0, read_value=False)


class _Count:
    """Needs the sum over all pieces and replicas of what a mean divides by."""

    def __init__(self) -> None:
        self.told = _Told()

    def total(self) -> tf.Tensor:
        return self.told.read("total", tf.zeros(()))

    def join(self, replica: int, records: list[tf.Tensor], rows: list[int]) -> tf.Tensor:
        return tf.add_n(records)

    def solve(self, record: tf.Tensor) -> tf.Tensor:
        return _collectives.sum_on_host(record)

    def tell(self, replica: int, answer: tf.Tensor, piece: int) -> None:
        if not piece:
            self.told.set(replica, "total", answer)


class _Answer(NamedTuple):
    value: tf.Tensor
    counts: tf.Tensor
    of_sources: list[tf.Tensor | None]
    of_weights: list[tf.Tensor | None]


class _WholeLoss:
    """Needs a loss's value on the whole batch, and its gradients.

    Attributes:
        take_part: Takes the loss and its counts on one replica's joined tensors.
        terms: The number of counts that the pieces read.
        sources: The places of the tensors that may need a gradient.
        weights: The trainable variables that the loss reads itself.
        first_serial: If the pieces run eagerly, their tensors have this serial number or a higher.
    """

    take_part: Callable[[list[Any]], list[tf.Tensor]]
    terms: int

    def __init__(self, refuse: Callable[[str], str], has_rows_of_data: bool) -> None:
        self._refuse, self._has_rows_of_data = refuse, has_rows_of_data
        self.sources: list[int] = []
        self.weights: list[tf.Variable] = []
        self.first_serial: int | None = None
        self._last_serial = 0
        self.told = _Told()
        # For each replica, this has the row at which each of its pieces starts, and the last ends.
        self._starts: dict[int, list[int]] = {}

    def read(self, tensors: list[Any], dtype: tf.DType, share: tf.Tensor) -> tf.Tensor:
        """Returns the value, and gives the gradients back through these tensors of one piece."""
        value = tf.cast(self.told.read("value", tf.zeros((), dtype)), dtype)
        given = [tensors[place] for place in self.sources]
        given += [tf.convert_to_tensor(weight) for weight in self.weights]
        # Rows count in one piece alone, which the mean over the pieces would lessen.
        whole = [self.told.read(key, each) for key, each in enumerate(given)]
        has_rows = [key < len(self.sources) and _rows.has_rows(t) for key, t in enumerate(given)]

        def backward(dy: tf.Tensor) -> list[tf.Tensor]:
            dy = _collectives.sum_on_host(tf.cast(dy, tf.float64))
            factors = dy, tf.math.divide_no_nan(dy, tf.cast(share, tf.float64))
            return [
                tf.cast(gradient * tf.cast(factors[is_cut], gradient.dtype), tensor.dtype)
                for gradient, tensor, is_cut in zip(whole, given, has_rows)
            ]

        return with_gradient(value, given, backward) if given else value

    def join(self, replica: int, records: list[list[Any]], rows: list[int]) -> list[Any]:
        self._last_serial = tf_internals.next_serial()
        lengths = [_rows.known_counts(record) for record in records]
        wanted = [{own} for own in rows] if self._has_rows_of_data else lengths
        if any(len(each) != 1 for each in lengths) or lengths != wanted:
            raise ValueError(self._refuse(gathering.OTHER_ROWS))
        self._starts[replica] = list(itertools.accumulate(map(min, lengths), initial=0))
        # A piece without rows may have any shape.
        filled = [record for record, each in zip(records, lengths) if min(each)] or records[:1]
        try:
            return _rows.joined(filled)
        except tf.errors.InvalidArgumentError as error:
            cause = "its arguments have other lengths in each piece. Pad them to one length"
            raise ValueError(self._refuse(cause)) from error

    def solve(self, record: list[Any]) -> _Answer:
        # A gradient in 16 bits would vanish here, where it has no loss scale.
        tensors = [_widened(part) for part in record]
        sources = [tensors[place] for place in self.sources]
        with tf.GradientTape() as tape, self._refusing_others_than(tensors):
            tape.watch(sources)
            part, *counts = self.take_part(tensors)
        if tf.executing_eagerly() and sources:
            self.weights = list(tape.watched_variables())
        gradients: Nest = tape.gradient(part, (sources, self.weights)) if sources else ([], [])
        dense = ([g if g is None else tf.convert_to_tensor(g) for g in each] for each in gradients)
        if len(counts) != self.terms:  # Its trial has not got as far as the terms.
            counts = [tf.add_n(counts)] * self.terms
        whole = _collectives.sum_on_host(
            tf.stack([tf.cast(n, tf.float64) for n in (part, *counts)])
        )
        return _Answer(whole[0], tf.cast(whole[1:], tf.float32), *dense)

    def _refusing_others_than(self, arguments: list[Any]) -> AbstractContextManager[None]:
        """Checks an eager loss, which would get the last piece's value of any other tensor."""
        if self.first_serial is None or not tf.executing_eagerly():
            return nullcontext()
        of_pieces = range(self.first_serial, self._last_serial)
        given = set(map(id, tf.nest.flatten(arguments, expand_composites=True)))

        def check(kind: str, inputs: Any, outputs: Any) -> None:
            for tensor in tf_internals.tensors_among(inputs):
                is_other = tensor.dtype != tf.resource and id(tensor) not in given
                if is_other and tf_internals.serial_of(tensor) in of_pieces:
                    what = f"a tensor with the shape {tensor.shape}"
                    raise ValueError(self._refuse(_OTHER_TENSOR.format(what)))

        return tf_internals.watching_ops(check)

    def tell(self, replica: int, answer: _Answer, piece: int) -> None:
        if not piece:
            self.told.set(replica, "value", answer.value)
            for place, count in enumerate(tf.unstack(answer.counts)):
                self.told.set(replica, ("count", place), count)
            for key, gradient in enumerate(answer.of_weights, len(self.sources)):
                self.told.set(replica, key, gradient)
        start, end = self._starts[replica][piece : piece + 2]
        for key, gradient in enumerate(answer.of_sources):
            self.told.set(
                replica, key, _rows.between(gradient, start, end) if end > start else None
            )


def _widened(part: Any) -> Any:
    is_float = isinstance(part, tf.Tensor) and part.dtype.is_floating
    return tf.cast(part, work_dtype(part.dtype)) if is_float else part
