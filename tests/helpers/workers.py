"""Real worker processes on loopback."""

import contextlib
import json
import os
import socket
import subprocess
import sys
import time
from pathlib import Path

ROOT = Path(__file__).parents[2]


class WorkerError(RuntimeError):
    pass


def launch(count, arguments, directory, time_limit=300.0):
    """Runs `python ARGUMENTS` as each worker of a cluster, with the logs in `directory`.

    If one fails, or the time is up, all are killed and the error holds the logs.
    """
    with contextlib.ExitStack() as stack:
        # All held at once, so that the ports differ.
        sockets = [
            stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)
        ]
        cluster = {"worker": [f"127.0.0.1:{held.getsockname()[1]}" for held in sockets]}
    logs = [Path(directory) / f"worker{index}.log" for index in range(count)]
    processes = []
    with contextlib.ExitStack() as stack:
        for index, log in enumerate(logs):
            config = json.dumps({"cluster": cluster, "task": {"type": "worker", "index": index}})
            process = subprocess.Popen(
                [sys.executable, *map(str, arguments)],
                cwd=ROOT,
                env={**os.environ, "TF_CONFIG": config, "CUDA_VISIBLE_DEVICES": ""},
                stdout=stack.enter_context(log.open("w")),
                stderr=subprocess.STDOUT,
            )
            stack.callback(process.wait)
            stack.callback(process.kill)
            processes.append(process)
        deadline = time.monotonic() + time_limit
        while True:
            codes = [process.poll() for process in processes]
            if any(codes) or None not in codes or time.monotonic() > deadline:
                break
            time.sleep(0.1)
    if any(codes):
        faults = {index: f"exited with {code}" for index, code in enumerate(codes) if code}
    else:
        faults = {i: f"hung for {time_limit:g} s" for i, code in enumerate(codes) if code is None}
    if faults:
        reports = (f"Worker {i} {fault}:\n{logs[i].read_text()}" for i, fault in faults.items())
        raise WorkerError("\n".join(reports))


def index():
    return json.loads(os.environ["TF_CONFIG"])["task"]["index"]
