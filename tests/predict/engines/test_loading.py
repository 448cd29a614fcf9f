import subprocess
import sys

from nnunet_fbp import Predictor
from tests.support.models import stock_model

PROGRAM = """
import sys, threading, numpy
from nnunet_fbp import Predictor
ensemble, start = Predictor(sys.argv[1], crop=False).loaded.networks[0].open(), threading.Barrier(4)
sys.setswitchinterval(1e-6)
for _ in range(4):
    threading.Thread(target=lambda: (start.wait(), ensemble(numpy.zeros((1, 16, 16, 16), "f4")))).start()
"""


def test_threads_that_start_together_in_a_new_process_do_not_deadlock(tmp_path):
    """Unguarded, a process hangs only now and then."""
    _ = Predictor(stock_model(tmp_path), crop=False).loaded.networks[0].open()
    for _ in range(10):
        ended = subprocess.run([sys.executable, "-c", PROGRAM, tmp_path], capture_output=True, timeout=60)
        assert (ended.returncode, ended.stderr) == (0, b"")
