import sys

from support.processes import ROOT, succeed


def test_speech():
    """On one thread, since torch's wait for each other while other tests have the cores."""
    env = {"OMP_NUM_THREADS": "1", "HF_HUB_OFFLINE": "1"}
    shown = succeed(sys.executable, ROOT / "examples/speech.py", env=env)
    assert float(shown.split()[-1].removesuffix("%")) > 70
