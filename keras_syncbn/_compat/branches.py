"""The gradient of a branch of `tf.cond` or `tf.switch_case`, which is a graph of its own."""

from collections.abc import Callable
from typing import Any

import tensorflow as tf
from tensorflow.python.ops import cond_v2, control_flow_v2_func_graphs

from keras_syncbn._patching import wrap_for_good


def is_branch(graph: tf.Graph) -> bool:
    return isinstance(graph, control_flow_v2_func_graphs.CondBranchFuncGraph)


def chooser_of(branch: tf.Graph) -> tf.Operation:
    """Returns the op in the outer graph that runs this branch."""
    return branch._forward_cond


def after_each_gradient(hook: Callable[[tf.Graph], None]) -> None:
    """From now on, `hook` is given each branch whose gradient has just been traced.

    It is called within the gradient's graph, which can still be changed.
    """

    def hooked(differentiate: Callable[..., Any], branch: tf.Graph, upstream: Any) -> Any:
        gradients = differentiate(branch, upstream)
        hook(branch)
        return gradients

    wrap_for_good(cond_v2, "_grad_fn", hooked)


def stand_ins(gradient: tf.Graph) -> list[tuple[tf.Tensor, tf.Tensor]]:
    """Pairs each tensor of a branch with the one that stands for it in the branch's gradient."""
    # Outside XLA, a tensor travels in an optional, which is empty if the other branch has run.
    wrapped = gradient._wrapped_intermediates.items()
    unwrapped = [(each.op.inputs[0], gradient._indirect_captures[key]) for key, each in wrapped]
    return [*gradient.captures, *unwrapped]
