import platform
import subprocess
import sys
from pathlib import Path

import pytest
from rlvr.workflows import heap

SCRIPT = """
import psutil, runpy, sys
heap = runpy.run_path(sys.argv[1])
heap["keep_freed_memory"]()
resident = lambda: print(psutil.Process().memory_info().rss >> 20)
resident()
blocks = [b"x" * 2**22 for _ in range(25)]
del blocks
resident()
heap["release_freed_memory"]()
resident()
"""


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="needs glibc")
def test_freed_memory_is_kept_until_it_is_released():
    output = subprocess.check_output([sys.executable, "-c", SCRIPT, Path(heap.__file__)])
    before, kept, released = map(int, output.split())
    assert kept > before + 90 > released + 80
