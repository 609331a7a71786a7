"""Prints the figures of docs/performance.md. Needs Keras 3 and tf-keras; PyTorch is optional."""

import argparse
import importlib
import os
import subprocess
import sys

SECTIONS = {
    "layer": "layer.one_layer",
    "tiny": "layer.tiny_layers",
    "modes": "modes.all_modes",
    "sizes": "layer.changing_sizes",
    "step": "steps.whole_steps",
    "step-on-tf-keras": "steps.on_tf_keras",
    "synchronized": "steps.synchronized_steps",
    "jit": "steps.compiled_fit",
    "gathering": "gathering.compare",
    "profile": "steps.profile",
    "accumulation": "steps.accumulation",
    "update": "steps.statistics_update",
    "startup": "steps.first_step_and_memory",
    "scaling": "steps.scaling",
    "recompute": "memory.recomputing",
    "recompute-xla": "memory.under_xla",
    "recompute-unusual": "unusual_models.compare",
    "largest-batch": "memory.largest_batch",
    "depth": "memory.depth",
    "pytorch": "memory.pytorch",
    "pieces": "pieces.beside_whole_batch",
    "more-pieces": "pieces.ten_times_as_many",
    "largest-in-pieces": "pieces.largest_batch",
    "advice": "pieces.advice",
    "verify-programs": "verification.of_programs",
    "verify-applications": "verification.of_applications",
    "verify-time": "verification.beside_a_first_step",
    "gpu": "gpu.through_tensorflow",
}


def main():
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    parser.add_argument("sections", nargs="*", help=f"of {', '.join(SECTIONS)}; default: all")
    parser.add_argument("--here", action="store_true", help="run one section in this process")
    flags = parser.parse_args()
    if unknown := set(flags.sections) - set(SECTIONS):
        parser.error(f"unknown sections: {sorted(unknown)}")
    if flags.here:
        module, function = SECTIONS[flags.sections[0]].split(".")
        getattr(importlib.import_module(f"benchmarks.{module}"), function)()
        return
    # TensorFlow fixes its devices and oneDNN when it starts, so each section gets a process.
    for section in flags.sections or SECTIONS:
        for onednn in (
            ("0", "1") if section in ("layer", "sizes", "step", "synchronized") else ("1",)
        ):
            print(f"\n## {section}, TF_ENABLE_ONEDNN_OPTS={onednn}", flush=True)
            environment = {
                **os.environ,
                "TF_CPP_MIN_LOG_LEVEL": "3",
                "TF_ENABLE_ONEDNN_OPTS": onednn,
                "TF_USE_LEGACY_KERAS": str(int(section == "step-on-tf-keras")),
            }
            environment |= {} if section == "gpu" else {"CUDA_VISIBLE_DEVICES": ""}
            command = [sys.executable, "-m", "benchmarks", "--here", section]
            subprocess.run(command, env=environment, check=True)


main()
