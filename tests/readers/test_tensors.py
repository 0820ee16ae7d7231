"""Tensor columns arrive in their own shape. Ray's are written here as its source lays them out."""

import json
import pickle

import numpy as np
import pyarrow as pa
import pytest

from batchwire import Arrays, Dataset, Loader
from batchwire_service.core.errors import DataError
from support.rows import as_arrow, contents, released_fingerprint, save
from support.servers import get, serve_all

CUBES = np.arange(18, dtype=np.float32).reshape(3, 2, 3)
UNEVEN = [np.arange(24).reshape(2, 3, 4), None, np.arange(6).reshape(3, 1, 2)]
V1, V2 = "ray.data.arrow_tensor", "ray.data.arrow_tensor_v2"
RAY_VARIABLE = "ray.data.arrow_variable_shaped_tensor"


def extension(storage, name, parameters):
    metadata = {"ARROW:extension:name": name, "ARROW:extension:metadata": parameters}
    return pa.table([storage], pa.schema([pa.field("x", storage.type, metadata=metadata)]))


def flat(tensors):
    return [None if tensor is None else tensor.ravel() for tensor in tensors]


def ray(tensors=CUBES, name=V2, parameters=None):
    kind = (pa.list_ if name == V1 else pa.large_list)(pa.from_numpy_dtype(tensors[0].dtype))
    parameters = parameters or json.dumps(tensors[0].shape)
    return extension(pa.array(flat(tensors), kind), name, parameters)


def variable(tensors, name="arrow.variable_shape_tensor", parameters="{}", shapes=None):
    rank, item = tensors[0].ndim, pa.from_numpy_dtype(tensors[0].dtype)
    kinds = pa.list_(item), pa.list_(pa.int32(), rank)
    if name == RAY_VARIABLE:
        kinds = pa.large_list(item), pa.list_(pa.int64())
    shapes = shapes or [[0] * rank if tensor is None else tensor.shape for tensor in tensors]
    members = pa.array(flat(tensors), kinds[0]), pa.array(shapes, kinds[1])
    nulls = pa.array([tensor is None for tensor in tensors])
    storage = pa.StructArray.from_arrays(members, ["data", "shape"], mask=nulls)
    return extension(storage, name, parameters)


def listed(tensors):
    return [None if tensor is None else tensor.tolist() for tensor in tensors]


def batch_of(table):
    return Arrays()(as_arrow(table).to_batches()[0])


@pytest.mark.parametrize("suffix", ["parquet", "arrow"])
@pytest.mark.parametrize("name", [V1, V2])
@pytest.mark.parametrize("parameters", [b"[2, 3]", pickle.dumps((2, 3), 5)])
def test_rays_fixed_shapes(tmp_path, prepared, suffix, name, parameters):
    batch = batch_of(prepared(save(tmp_path / f"x.{suffix}", ray(CUBES, name, parameters))))
    assert list(batch) == ["x"]
    assert np.array_equal(batch["x"], CUBES)


class ArrowTensorType:
    pass


class ArrowVariableShapedTensorType:
    pass


class Early:
    """Pickles as a type of early Ray does."""

    def __init__(self, kind, *arguments):
        self.reduced = kind, arguments

    def __reduce__(self):
        return self.reduced


def test_the_unnamed_types_of_early_ray(tmp_path, prepared):
    fixed = pickle.dumps(Early(ArrowTensorType, (2, 3), pa.float32()))
    path = save(tmp_path / "x.parquet", ray(CUBES, "arrow.py_extension_type", fixed))
    assert np.array_equal(batch_of(prepared(path))["x"], CUBES)
    rank = pickle.dumps(Early(ArrowVariableShapedTensorType, pa.int64(), 3))
    save(path, variable(UNEVEN, "arrow.py_extension_type", rank))
    assert contents(prepared(path)) == {"x": listed(UNEVEN)}


def test_other_values_settings_and_places(tmp_path, prepared):
    path = tmp_path / "x.parquet"
    assert np.array_equal(batch_of(prepared(save(path, ray(CUBES > 4))))["x"], CUBES > 4)
    batch = batch_of(prepared(save(path, ray([CUBES[0], None])), types={"x": "int8"}))
    assert batch["x"].tolist() == [CUBES[0].tolist(), [[0] * 3] * 2]
    assert batch["x_mask"].all(axis=(1, 2)).tolist() == [True, False]
    inner = pa.StructArray.from_arrays(ray()["x"].chunks, fields=list(ray().schema))
    assert np.array_equal(batch_of(prepared(save(path, {"s": inner})))["s"]["x"], CUBES)


def test_a_pickle_is_never_loaded(tmp_path, prepared):
    class Shape:
        def __reduce__(self):
            return (tmp_path / "loaded").touch, ()

    path = save(tmp_path / "x.parquet", ray(parameters=pickle.dumps(Shape())))
    with pytest.raises(DataError, match=r"Column 'x' .* shape cannot be read.*`shape`"):
        prepared(path)
    assert np.array_equal(batch_of(prepared(path, shape={"x": [2, 3]}))["x"], CUBES)
    assert not (tmp_path / "loaded").exists()


@pytest.mark.parametrize("suffix", ["parquet", "arrow"])
@pytest.mark.parametrize(
    ("options", "axes"),
    [
        ({}, (0, 1, 2)),
        ({"parameters": '{"permutation": [2, 0, 1], "dim_names": ["a", "b", "c"]}'}, (2, 0, 1)),
        ({"name": RAY_VARIABLE, "parameters": "3"}, (0, 1, 2)),
        ({"name": RAY_VARIABLE, "parameters": pickle.dumps(3, 5)}, (0, 1, 2)),
    ],
)
def test_variable_shapes(tmp_path, prepared, suffix, options, axes):
    path = save(tmp_path / f"x.{suffix}", variable(UNEVEN, **options))
    logical = [None if tensor is None else tensor.transpose(axes) for tensor in UNEVEN]
    assert contents(prepared(path)) == {"x": listed(logical)}


def test_a_row_that_contradicts_its_shape(tmp_path, prepared):
    for table in (ray(parameters="[2, 2]"), variable(list(CUBES), shapes=[[2, 2]] * 3)):
        with pytest.raises(DataError, match=r"Column 'x' .* a row has 6 values"):
            prepared(save(tmp_path / "x.parquet", table))


def test_rays_files_may_differ_in_shape(tmp_path, prepared):
    turned, uneven = CUBES.reshape(3, 3, 2), [CUBES[0][:1], CUBES[1]]
    save(tmp_path / "0.parquet", ray())
    save(tmp_path / "1.parquet", ray(turned, V1))
    save(tmp_path / "2.parquet", variable(uneven, RAY_VARIABLE, "2"))
    assert contents(prepared(tmp_path)) == {"x": listed([*CUBES, *turned, *uneven])}


def test_arrows_fixed_shapes_that_differ_can_be_served_flat(tmp_path, prepared):
    for name, cubes in {"a": CUBES, "b": CUBES.reshape(3, 3, 2)}.items():
        save(tmp_path / f"{name}.arrow", {"x": pa.FixedShapeTensorArray.from_numpy_ndarray(cubes)})
    with pytest.raises(DataError, match=r"Column 'x' .* \[\] in the dataset setting `shape`"):
        prepared(tmp_path)
    assert contents(prepared(tmp_path, shape={"x": []})) == {"x": listed(flat(CUBES)) * 2}


@pytest.mark.parametrize(
    ("table", "shape", "fingerprint"),
    [
        (ray(), {"x": []}, "aec031ecf9f13149dcb2b13024aede58"),
        (ray(), {"x": [6]}, "aec031ecf9f13149dcb2b13024aede58"),
        (ray([CUBES[0], None]), {"x": []}, "5b993a13f9857880a351de7a8dd2b5f2"),
        (ray(CUBES[:, 0]), {}, "732822f7d887f5e69844138cc262ef5b"),
        (variable(UNEVEN), {"x": []}, "f972936f4b449351a625a9fa636a2168"),
        (variable(UNEVEN, RAY_VARIABLE, "3"), {"x": []}, "ae2d026982c2f0be574206c8b54d41db"),
    ],
)
def test_the_fingerprints_that_release_51425d5_gave(tmp_path, prepared, table, shape, fingerprint):
    assert (
        released_fingerprint(prepared(save(tmp_path / "x.parquet", table), shape=shape))
        == fingerprint
    )


def test_both_modes_give_the_same_tensors(tmp_path):
    cubes = np.arange(72).reshape(3, 2, 3, 4)
    kind = pa.fixed_shape_tensor(pa.int64(), [2, 3, 4], permutation=[2, 0, 1])
    permuted = kind.wrap_array(pa.array(flat(cubes), kind.storage_type))
    padded = np.zeros((3, 3, 3, 4))
    padded[0, :2], padded[2, :, :1, :2] = UNEVEN[0], UNEVEN[2]
    cases = {
        "ray": (ray(), CUBES),
        "permuted": ({"x": permuted}, cubes.transpose(0, 3, 1, 2)),
        "variable": (variable(UNEVEN), padded),
        "ray variable": (variable(UNEVEN, RAY_VARIABLE, "3"), padded),
    }
    paths = {n: save(tmp_path / f"{n}.parquet", c[0], row_group_size=2) for n, c in cases.items()}
    modes = "prepare", "stream"
    served = {f"{n} {mode}": {"path": p, "mode": mode} for n, p in paths.items() for mode in modes}
    served["flat"] = served["ray stream"] | {"shape": {"x": []}}
    with serve_all(tmp_path, served) as server:
        for name, (_, expected) in cases.items():
            for mode in modes:
                (batch,) = Loader(Dataset(server.address, f"{name} {mode}"), 3)
                assert np.array_equal(batch["x"], expected), (name, mode)
                assert ("x_mask" in batch) == ("variable" in name)
        (batch,) = Loader(Dataset(server.address, "flat"), 3)
        assert np.array_equal(batch["x"], CUBES.reshape(3, 6))
        # A stream's fingerprint comes from the files' bytes, and from settings that change them.
        flat_one, shaped = (get(server, f"/datasets/{n}").json() for n in ("flat", "ray stream"))
        assert flat_one["fingerprint"] == shaped["fingerprint"]
