"""Runs the tests in tests/gpu, which check and time the CUDA path, and prints their figures. It needs no network.

The exit status is 1 if a check fails. A missed speed target is shown, and is no failure.
"""

import argparse
import os
import subprocess
import sys
import tempfile
from importlib.util import find_spec
from pathlib import Path
from zipfile import ZipFile

ROOT = Path(__file__).resolve().parents[1]
CHECKS = "kernels", "graphs", "gradient", "memory", "learning", "api", "resume"
PARTS = *CHECKS, "decode-few", "decode-many", "update", "deterministic", "reference", "trl"

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("parts", nargs="*", metavar="PART", help=f"of {', '.join(PARTS)}; the default is all")
parser.add_argument("--small", action="store_true", help="toy sizes on the CPU, with Triton's interpreter")
parser.add_argument("--limit", type=float, default=180, metavar="SECONDS", help="for each test (default: 180)")
arguments = parser.parse_args()
if unknown := [part for part in arguments.parts if part not in PARTS]:
    parser.error(f"there is no part called {unknown[0]}. Choose from {', '.join(PARTS)}.")
chosen = " or ".join(f"part(name='{part}')" for part in arguments.parts or PARTS)

with tempfile.TemporaryDirectory() as unpacked:
    if not (find_spec("pydantic") and find_spec("xdist")):  # scripts/gpu_wheels.sh gathers them
        for wheel in ROOT.glob(".whl/*.whl"):
            ZipFile(wheel).extractall(unpacked)
    path = os.pathsep.join(filter(None, [unpacked, str(ROOT), os.environ.get("PYTHONPATH")]))
    environment = {**os.environ, "PYTHONPATH": path, **({"CUDA_VISIBLE_DEVICES": ""} if arguments.small else {})}
    # One worker, so that timings have the GPU to themselves. If a test faults or hangs, a new worker takes the rest.
    options = ["--numprocesses=1", "--max-worker-restart=99", "-o", "faulthandler_exit_on_timeout=true"]
    options += ["-o", f"faulthandler_timeout={arguments.limit}", "--tb=short", "-q"]
    options += ["-m", f"{'slow' if arguments.small else 'gpu'} and ({chosen})"]
    sys.exit(subprocess.call([sys.executable, "-m", "pytest", "tests/gpu", *options], cwd=ROOT, env=environment))
