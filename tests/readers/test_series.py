"""The files of a folder are stacked only if they are one table."""

import pytest

from batchwire import BatchwireError, Dataset
from support.folders import write
from support.rows import contents
from support.servers import FREE_PORTS, get, serve_all
from support.shards import addresses, configure, serve_shards

UUID = "8d3c1b52-dead-4f0e-9c1a-{}2f6a7b8c9d0"


def tables(folder, text):
    """Writes `name:column,column` for each word, with one row. The suffix is Parquet by default."""
    for word in text.split():
        name, columns = word.split(":")
        columns = columns.split(",")
        if name.endswith(".csv"):
            write(folder, **{name: ",".join(columns) + "\n" + ",".join("1" * len(columns)) + "\n"})
        else:
            write(folder, **{f"{name}.parquet": {column: [1] for column in columns}})
    return folder


@pytest.mark.parametrize(
    "text",
    [
        "shops:id,town sales:id,town",
        "shops:id,town sales:town,id",
        "2026-01:id 2026-02:id,score",
        "sales_jan:id,a sales_feb:id,a,b",
        "v1/part-0:id,a,b v2/part-0:id,a,c",
        "north:id south:id,__index_level_0__",
        "en:id,text fr:id,text,note",
        "city=Oslo/0:id city=Rome/0:id,score",
        f"part-0-{UUID.format('a')}.c000.snappy:id part-0-{UUID.format('b')}.c000:id,score",
        "3fa9bc0de1-0:id abcdefabcd-0:id,score",
        "books-0:id web-0:id web-1:id,score",
    ],
)
def test_one_table(tmp_path, prepared, text):
    assert contents(prepared(tables(tmp_path / "d", text)))["id"] == [1] * len(text.split())


@pytest.mark.parametrize(
    ("text", "named"),
    [
        ("shops.csv:id,town sales.csv:id,amount", "sales.csv has 'amount'.*shops.csv has 'town'"),
        ("users:id,name,made admins:id,name,made,level", "admins.*users"),
        ("users2024:id,name,made orders2024:id,sum,made", "orders2024.*users2024"),
        ("table1:id,year,age,sex table2:id,year,pay", "table1.*table2"),
        ("train_q:id,topic,q train_a:id,topic,a", "train_a.*train_q"),
        ("0:id,a 1:id,b", "0.parquet.*1.parquet"),
        ("table=a/0:id,a table=b/0:id,b", "table=a.*table=b"),
        ("train.csv:id,text,y test.csv:id,text test_labels.csv:id,y", "test_labels.csv"),
        ("train.csv:id,text test_labels.csv:id,y", "test_labels.csv"),
        ("x_train:a,b y_train:a x_test:a,b", "x_train.*y_train"),
        ("data/chunk-000/file-000:i,action meta/tasks:i,task", "meta/tasks"),
    ],
)
def test_different_tables(tmp_path, prepared, text, named):
    folder = tables(tmp_path / "d", text)
    with pytest.raises(BatchwireError, match=f"different tables: .*{named}") as refusal:
        prepared(folder)
    advised = str(refusal.value).partition("a path such as ")[2].split()[0]
    assert prepared(advised).rows == 1
    assert prepared(folder / "**/*.*").rows == len(text.split())


def test_settings_say_that_it_is_one_table(tmp_path, prepared):
    folder = tables(tmp_path / "d", "new:id,body old:id,text")
    assert contents(prepared(folder, columns=["id", "text"]))["text"] == [None, 1]
    assert contents(prepared(folder, rename={"body": "text"}))["text"] == [1, 1]
    with pytest.raises(BatchwireError, match="different tables"):
        prepared(folder, format="parquet")


def test_a_split_may_lack_the_labels(tmp_path, prepared):
    folder = tables(tmp_path / "d", "train.csv:id,text,a,b,c test.csv:key,text")
    assert contents(prepared(folder, split="test"))["a"] == [None]


def test_stream_mode_and_shards_refuse_them_too(tmp_path):
    tables(tmp_path / "d", "sales:id,amount shops:id,town")
    with serve_all(tmp_path, {"d": {"path": "d", "mode": "stream"}, "ok": "d/*"}, *FREE_PORTS) as s:
        assert "different tables" in get(s, "/datasets/d").json()["error"]
    configure(tmp_path, {"d": {"path": "d"}})
    with (
        serve_shards(tmp_path, ["0/2", "1/2"]) as servers,
        pytest.raises(BatchwireError, match=r"different tables: sales.*shops"),
    ):
        Dataset(addresses(servers), "d")
