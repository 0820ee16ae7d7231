import re
import sys

from support import ROOT, public_data, succeed


def last_accuracy(example, *arguments):
    shown = succeed(sys.executable, ROOT / "examples" / example, *arguments)
    return float(re.findall(r"accuracy ([\d.]+)%", shown)[-1])


def test_digits():
    assert last_accuracy("digits.py") > 90


def test_penguins():
    assert last_accuracy("penguins.py", public_data("penguins/penguins.csv")) > 90
