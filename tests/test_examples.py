import re
import sys

from support import ROOT, succeed


def last_accuracy(example, *arguments):
    shown = succeed(sys.executable, ROOT / "examples" / example, *arguments)
    return float(re.findall(r"accuracy ([\d.]+)%", shown)[-1])


def test_digits():
    assert last_accuracy("digits.py") > 90
