"""Runs the demo or the tests in `.venv`, which it sets up first. More arguments are passed on."""

import argparse
import os
import subprocess
import sys
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parent
PYTHON = ROOT / ".venv" / ("Scripts" if os.name == "nt" else "bin") / "python"
COMMANDS = {"demo": ["keras_syncbn.demo"], "test": ["pytest", "-n", "2"]}

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("task", choices=COMMANDS)
parser.add_argument("arguments", nargs=argparse.REMAINDER)
flags = parser.parse_args()

if not PYTHON.parent.exists():
    print("Setting up .venv. TensorFlow is a large download.", flush=True)
    venv.create(ROOT / ".venv", with_pip=True)
install = ["pip", "install", "--quiet", "--no-compile", "--editable", f".[{flags.task}]"]
for command in (install, COMMANDS[flags.task] + flags.arguments):
    if code := subprocess.call([PYTHON, "-m", *command], cwd=ROOT):
        sys.exit(code)
