"""The example that trains on real data. test_frameworks.py runs those in folders of their own."""

import re
import runpy

from support.processes import ROOT


def test_digits(capsys):
    runpy.run_path(str(ROOT / "examples/digits.py"), run_name="__main__")
    assert float(re.findall(r"accuracy ([\d.]+)%", capsys.readouterr().out)[-1]) > 90
