import platform
import subprocess
import sys
from pathlib import Path

import pytest

SCRIPT = """
import psutil, sys
from unittest.mock import MagicMock
sys.modules.update(dict.fromkeys(["torch", "torch.utils", "torch.utils.deterministic"], MagicMock()))
from rlvr.hardware import keeping_freed_memory
resident = lambda: print(psutil.Process().memory_info().rss >> 20)
with keeping_freed_memory():
    resident()
    blocks = [b"x" * 2**22 for _ in range(25)]
    del blocks
    resident()
resident()
"""


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="needs glibc")
def test_freed_memory_is_kept_until_it_is_released():
    output = subprocess.check_output([sys.executable, "-c", SCRIPT], cwd=Path(__file__).parents[1])
    before, kept, released = map(int, output.split())
    assert kept > before + 90 > released + 80
