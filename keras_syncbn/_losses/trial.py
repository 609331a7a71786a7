"""Traces a user's loss in a graph that never runs, to see what it does."""

import dataclasses
import re
import weakref

import tensorflow as tf

from keras_syncbn import _compat, _step
from keras_syncbn._compat import graphs, one_device, tf_internals
from keras_syncbn._losses.calls import Loss, LossCall

_EFFECTS = re.compile("Assign|Resource(Scatter|Apply)|Random|Rng|PyFunc|Print|Summary|Collective")


@dataclasses.dataclass
class Trial:
    """What a loss did with one replica's rows, as far as it got."""

    has_finished: bool = False
    # It has communicated, or has asked for the number of replicas.
    knows_replicas: bool = False
    holds_whole_batch_loss: bool = False
    # It has returned one number, and not one for each row.
    is_reduced: bool = False
    # This is the number of its terms, each of which may divide by a count of its own.
    terms: int = 1
    # This names a tensor with the replica's rows that it has read, and that is no argument.
    other_rows: str | None = None
    # It has read the number of the replica's rows from a tensor of the step.
    reads_own_count: bool = False
    # This names any tensor of the step that it has read, and that is no argument.
    other_tensor: str | None = None
    # It neither assigns nor draws anything, so it can be run once more without any effect.
    is_repeatable: bool = False
    # These are the trainable variables that it has read.
    weights: list[tf.Variable] = dataclasses.field(default_factory=list)


_trials: weakref.WeakKeyDictionary[Loss, Trial] = weakref.WeakKeyDictionary()


def of(call: LossCall) -> Trial:
    """Returns the trial of this loss, which is made at its first call."""
    if call.loss not in _trials:
        _trials[call.loss] = _made(call)
    return _trials[call.loss]


def _made(call: LossCall) -> Trial:
    trial = Trial()

    def note_question() -> None:
        trial.knows_replicas = True

    def run() -> None:
        with (
            _compat.models.autograph_as_in_fit(),
            one_device.noting_questions(note_question),
            tf.GradientTape() as tape,
        ):
            result = call.run()
        trial.weights, trial.terms = list(tape.watched_variables()), len(result.terms)
        trial.is_reduced, trial.holds_whole_batch_loss = result.rank == 0, result.needs_all_rows

    try:
        with graphs.separate_traces():
            graph = tf.function(run, autograph=False).get_concrete_function().graph
    except Exception as error:
        # The loss may run only eagerly, or only on the whole batch. If it is just wrong, its real
        # call raises the same error.
        trial.knows_replicas |= tf_internals.is_refused_merge(error)
        return trial
    others, outputs = _other_tensors(call, graph), tf_internals.tensors_among(call.arguments.y_pred)
    rows = {None, *(output.shape[0] for output in outputs if output.shape.rank)}
    trial.has_finished, trial.other_tensor = True, next((each.name for each in others), None)
    trial.other_rows = next((t.name for t in others if t.shape.rank and t.shape[0] in rows), None)
    trial.knows_replicas |= any(op.type.startswith("Collective") for op in graph.get_operations())
    trial.reads_own_count = any(map(_is_number_of_rows, others))
    trial.is_repeatable = not any(map(_EFFECTS.search, graphs.types_in(graph.get_operations())))
    return trial


def _other_tensors(call: LossCall, graph: tf.Graph) -> list[tf.Tensor]:
    marks = list(map(_compat.tensors.marks_of, tf.nest.flatten(call.arguments)))
    given = set(map(id, tf_internals.tensors_among((call.arguments, marks))))
    if piece := _step.current().piece:
        given.add(id(piece.share))  # A metric that the loss updates reads it, but only here.
    return [
        tensor
        for tensor in graph.external_captures
        if tf.is_symbolic_tensor(tensor) and tensor.dtype != tf.resource and id(tensor) not in given
    ]


def _is_number_of_rows(tensor: tf.Tensor) -> bool:
    """Whether this is `tf.shape(x)[0]` of a tensor from the data, in any dtype."""
    operation = tensor.op.inputs[0].op if tensor.op.type == "Cast" else tensor.op
    if operation.type != "StridedSlice" or tensor.shape.rank != 0:
        return False
    shape, place = operation.inputs[0], tf.get_static_value(operation.inputs[1])
    return shape.op.type == "Shape" and place == [0] and graphs.may_read_data(shape, [])
