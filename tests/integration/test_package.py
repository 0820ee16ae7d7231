"""The public surface."""

import sys

import pytest

import batchwire
import batchwire_service
from support.processes import succeed


def public(owner):
    return sorted(name for name in dir(owner) if not name.startswith("_"))


def test_the_public_names():
    assert set(public(batchwire)) - {"huggingface"} == set(batchwire.__all__)
    assert batchwire.__all__ == [
        "Arrays",
        "BatchwireError",
        "Dataset",
        "Loader",
        "Mixture",
        "Tensors",
        "find_executable_batch_size",
        "memory_stats",
        "send_to_device",
    ]
    assert batchwire_service.__all__ == ["local"]
    assert public(batchwire.Dataset) == ["classes", "fingerprint", "schema"]
    assert public(batchwire.Loader) == [
        "batch_at",
        "batch_sampler",
        "batch_size",
        "close",
        "dataset",
        "epoch",
        "load_state_dict",
        "max_tokens",
        "origins",
        "repeated",
        "rewind",
        "sampler",
        "set_epoch",
        "state_dict",
        "stats",
        "step",
    ]


@pytest.mark.parametrize(
    ("module", "absent"),
    [
        ("batchwire", "torch fastapi ml_dtypes"),
        ("batchwire_service.app.server", "torch batchwire ml_dtypes"),
    ],
)
def test_importing_is_light(module, absent):
    loaded = succeed(sys.executable, "-c", f"import sys, {module}; print(*sys.modules)").split()
    assert not set(absent.split()) & set(loaded)


def test_bfloat16_is_known_by_its_name_before_anything_has_imported_it():
    script = "from batchwire_proto import casts; print(casts.named('bfloat16').itemsize)"
    assert succeed(sys.executable, "-c", script) == "2\n"
