"""Reads a traced step as a GPU would run it, from Grappler's result and the registered kernels."""

import collections
import functools

import tensorflow as tf
from tensorflow.core.protobuf import device_properties_pb2
from tensorflow.python.framework import function_def_to_graph, kernels, op_def_registry
from tensorflow.python.grappler import cluster, tf_optimizer

# These virtual CPUs stand for the GPUs. CPU:0 stays the host.
STAND_INS = {"CPU:1": "GPU:0", "CPU:2": "GPU:1"}


@functools.cache
def strategy(gpus):
    tf.distribute.MirroredStrategy._collective_key_base = 1000 + 100 * gpus
    return tf.distribute.MirroredStrategy(list(STAND_INS)[:gpus])


def optimized(traced, mixed_precision=False):
    """Returns the graph after Grappler, for two GPUs that have TensorFloat-32."""
    graph = tf.compat.v1.train.export_meta_graph(
        graph_def=traced.graph.as_graph_def(), graph=traced.graph
    )
    kept = [t.name for t in traced.outputs] + [op.name for op in traced.graph.control_outputs]
    graph.collection_def["train_op"].node_list.value.extend(kept)
    definition = graph.graph_def
    for node in (*definition.node, *(n for f in definition.library.function for n in f.node_def)):
        for stand_in, gpu in STAND_INS.items():
            node.device = node.device.replace(stand_in, gpu)
    devices = []
    for name in ("CPU:0", *STAND_INS.values()):
        device = device_properties_pb2.NamedDevice(
            name=f"/job:localhost/replica:0/task:0/device:{name}"
        )
        device.properties.type = name[:3]
        device.properties.environment.update(architecture="8", cuda="12000", cudnn="9000")
        devices.append(device)
    config = tf.compat.v1.ConfigProto()
    if mixed_precision:
        config.graph_options.rewrite_options.auto_mixed_precision = 1
    return tf_optimizer.OptimizeGraph(config, graph, cluster=cluster.Cluster(devices=devices))


def faults(definition):
    """Counts the ops that are put on a GPU and have no kernel, and the copies back to the host."""
    functions = {function.signature.name: function for function in definition.library.function}
    without_kernel, waits = collections.Counter(), collections.Counter()

    def visit(nodes, device):
        copied = set()
        by_name = {node.name: node for node in nodes}
        for node in nodes:
            if "GPU" in node.device and node.op != "Placeholder" and not _gpu_kernel(node):
                without_kernel[node.op] += 1
            given = [name for name in node.input if name[0] != "^"]
            for name, wants_host in zip(given, _on_host(node, "input_arg", device)):
                source, _, port = name.partition(":")
                made_on_host = _on_host(by_name[source], "output_arg", device)[int(port or 0)]
                if (
                    wants_host
                    and not made_on_host
                    and by_name[source].op != "Const"
                    and name not in copied
                ):
                    copied.add(name)
                    waits[by_name[source].op, node.op] += 1
            for value in node.attr.values():
                called = functions.get(value.func.name)
                if called and not called.attr["_XlaMustCompile"].b:
                    visit(
                        function_def_to_graph.function_def_to_graph_def(called)[0].node,
                        node.device or device,
                    )

    visit(definition.node, "")
    return without_kernel, waits


@functools.cache
def _registered(kind):
    found = kernels.get_registered_kernels_for_op(kind).kernel
    return [kernel for kernel in found if kernel.device_type in ("GPU", "DEFAULT")]


def _gpu_kernel(node):
    label = node.attr["_kernel"].s.decode() if "_kernel" in node.attr else ""

    def allows(constraint):
        value = node.attr[constraint.name]
        return set(value.list.type or [value.type]) <= {0, *constraint.allowed_values.list.type}

    fitting = [
        k for k in _registered(node.op) if k.label == label and all(map(allows, k.constraint))
    ]
    return max(fitting, key=lambda kernel: kernel.device_type == "GPU", default=None)


def _on_host(node, side, device):
    """Says for each input or output of an op whether it is in the host's memory."""
    kernel, definition = _gpu_kernel(node), op_def_registry.get(node.op)
    on_cpu = "CPU" in (node.device or device) or (kernel is None and node.op != "Placeholder")
    defaults = {attribute.name: attribute.default_value for attribute in definition.attr}
    found = []
    for argument in getattr(definition, side):
        if argument.type_list_attr:
            types = list(node.attr[argument.type_list_attr].list.type)
        else:
            name = argument.type_attr
            kind = (
                (node.attr[name] if name in node.attr else defaults[name]).type
                if name
                else argument.type
            )
            types = [kind] * (node.attr[argument.number_attr].i if argument.number_attr else 1)
        named = kernel is not None and argument.name in kernel.host_memory_arg
        # Functions take and return int32 on the host. A handle holds no values.
        passes = argument.type_list_attr or node.op == "Placeholder"
        for kind in map(tf.as_dtype, types):
            is_host = on_cpu or named or (passes and kind == tf.int32)
            found.append(
                side == "output_arg" if kind in (tf.resource, tf.variant) else bool(is_host)
            )
    return found
