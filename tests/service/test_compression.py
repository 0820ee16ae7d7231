"""Compressed frames carry the same batches in fewer bytes."""

import pytest

from batchwire import BatchwireError, Dataset, Loader, Mixture
from support.rows import as_is
from support.servers import get


@pytest.mark.parametrize("codec", ["lz4", "zstd"])
@pytest.mark.parametrize("name", ["plain", "coded", "packed", "images", "noisy", "streamed"])
def test_the_batches_are_the_same(get_dataset, name, codec):
    def batches(*codecs):
        mixture = Mixture([(get_dataset(name, augment=True, compression=c), 1) for c in codecs])
        return [b.to_pydict() for b in Loader(mixture, 9, shuffle=True, collate_fn=as_is)]

    assert batches(codec, None) == batches(None, None)


@pytest.mark.parametrize("codec", ["lz4", "zstd"])
def test_fewer_bytes_travel_and_tensors_stay_right(server, codec):
    def sent():
        lines = get(server, "/metrics").text.splitlines()
        return sum(float(x.split()[-1]) for x in lines if 'bytes_total{dataset="wide"' in x)

    before, rows = sent(), 0
    for batch in Loader(Dataset(server.address, "wide", compression=codec), 48, shuffle=True):
        assert (batch["image"] == batch["id"][:, None]).all()
        rows += len(batch["id"])
    assert rows == 3200
    assert 0 < sent() - before < 20 * 2**20


def test_an_unknown_codec_is_refused(server):
    with pytest.raises(BatchwireError, match="'lz4', 'zstd' or None, not 'gzip'"):
        Dataset(server.address, "wide", compression="gzip")
