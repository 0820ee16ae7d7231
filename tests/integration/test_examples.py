import re
import zipfile

import pytest

from support.forking import ForkServer
from support.processes import ROOT
from support.rows import public_data

# Optimizers import torch._dynamo. On one thread, since torch's wait for each other while other
# tests have the cores.
ENVIRONMENT = {"OMP_NUM_THREADS": "1", "HF_HUB_OFFLINE": "1"}
PYTHON = ForkServer("batchwire", "torch._dynamo", env=ENVIRONMENT)


@pytest.fixture(scope="module", autouse=True)
def fork_server():
    yield
    PYTHON.close()


def output(example, *arguments):
    return PYTHON.succeed(ROOT / "examples" / example, *arguments)


def last_accuracy(example, *arguments):
    return float(re.findall(r"accuracy ([\d.]+)%", output(example, *arguments))[-1])


def test_digits():
    assert last_accuracy("digits.py") > 90


def test_penguins():
    assert last_accuracy("penguins.py", public_data("penguins/penguins.csv")) > 90


def test_omniglot(tmp_path):
    with zipfile.ZipFile(public_data("omniglot/images_background_small1.zip")) as archive:
        archive.extractall(tmp_path)
    assert last_accuracy("omniglot.py", tmp_path) > 50


def test_language_model():
    shown = output("language_model.py", public_data("banking77/train.csv"))
    assert float(shown.split()[-1]) < 60


def test_speech():
    assert float(output("speech.py").split()[-1].removesuffix("%")) > 70


def test_an_unchanged_dataset_over_hdf5():
    shown = output("hdf5.py")
    assert "epoch 1: accuracy 100.0%" in shown
    assert "is the same: True" in shown


def test_boxes_follow_the_crop():
    shown = output("detection.py")
    (fits, first), (fit_too, second) = re.findall(r"(\d+) of (\d+) boxes", shown)
    assert (fits, fit_too) == (first, second)
    assert int(first) > 200
    assert first != second
