"""Runs the demo or the tests in `.venv`, which it sets up first. More arguments are passed on.

Both run on the installed package, in a copy of the project that lacks the package's source.
"""

import argparse
import os
import shutil
import subprocess
import sys
import tempfile
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parent
PYTHON = ROOT / ".venv" / ("Scripts" if os.name == "nt" else "bin") / "python"
COMMANDS = {"demo": ["keras_syncbn.demo"], "test": ["pytest", "-n", "2"]}

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("task", choices=COMMANDS)
parser.add_argument("arguments", nargs=argparse.REMAINDER)
flags = parser.parse_args()
os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")

if not PYTHON.parent.exists():
    print("Setting up .venv. TensorFlow is a large download.", flush=True)
    venv.create(ROOT / ".venv", with_pip=True)
# setuptools would put files from an earlier build into the wheel.
shutil.rmtree(ROOT / "build", ignore_errors=True)
install = ["pip", "install", "--quiet", "--no-compile", f".[{flags.task}]"]
if code := subprocess.call([PYTHON, "-m", *install], cwd=ROOT):
    sys.exit(code)
with tempfile.TemporaryDirectory() as directory:
    skipped = shutil.ignore_patterns(".*", "build", "keras_syncbn*")
    shutil.copytree(ROOT, directory, ignore=skipped, dirs_exist_ok=True)
    sys.exit(
        subprocess.call([PYTHON, "-m", *COMMANDS[flags.task], *flags.arguments], cwd=directory)
    )
