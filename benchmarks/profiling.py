"""Adds up TensorFlow's profile of a step by kind of op."""

import re
import tempfile
from pathlib import Path

import tensorflow as tf
from tensorflow.tsl.profiler.protobuf import xplane_pb2

# An op's event is named "node:Type". A collective's time includes its wait for the other replica.
GROUPS = {
    "convolutions": r":\w*Conv2[Dd]\w*$",
    "XLA programs": r"::ExecuteAsyncOnStream$",
    "their kernels alone": r"^(wrapped_[\w-]+|[\w-]+_fusion)[.\d]*$",
    "collectives": r":Collective\w+$",
    "other ops": r"[^:]:\w+$",
}


def by_group(step, steps=20):
    """Milliseconds per step."""
    for _ in range(3):
        step()
    with tempfile.TemporaryDirectory() as directory:
        options = tf.profiler.experimental.ProfilerOptions(host_tracer_level=3)
        with tf.profiler.experimental.Profile(directory, options):
            for _ in range(steps):
                step()
        (path,) = Path(directory).rglob("*.xplane.pb")
        space = xplane_pb2.XSpace.FromString(path.read_bytes())
    times = dict.fromkeys(GROUPS, 0.0)
    for plane in space.planes:
        for event in (event for line in plane.lines for event in line.events):
            name = plane.event_metadata[event.metadata_id].name
            for group in [g for g, pattern in GROUPS.items() if re.search(pattern, name)][:1]:
                times[group] += event.duration_ps / 1e9 / steps
    return times
