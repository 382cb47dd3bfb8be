import subprocess
import sys

import pytest


@pytest.mark.skipif(sys.platform != "linux", reason="Only GNU OpenMP needs it.")
def test_release_threads_ends_idle_workers_and_is_fork_safe():
    code = """
import os, psutil, time, torch
from ata_integrations.engine.cpu import release_threads
torch.set_num_threads(3)
torch.ones(2**22).sum()
before = psutil.Process().num_threads()
release_threads()
time.sleep(0.2)
assert psutil.Process().num_threads() == before - 2
assert torch.ones(2**22).sum() == 2**22 and torch.get_num_threads() == 3
if not (child := os.fork()):
    release_threads()
    os._exit(0)
assert os.waitpid(child, 0)[1] == 0
"""
    subprocess.run([sys.executable, "-c", code], check=True, timeout=60)
