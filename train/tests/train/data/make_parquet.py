"""Writes rows.parquet, with each column in another codec."""

import datetime
import decimal
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

moment = datetime.datetime(1970, 1, 1, 0, 0, 2)
table = pa.table(
    {
        "text": pa.array(["théâtre", "b", "c"]).dictionary_encode(),
        "label": pa.array([7, None, -1], pa.int64()),
        "values": pa.array([[0.5, float("inf")], [], [2.0]], pa.list_(pa.float32())),
        "image": [{"bytes": bytes([0, 255, row]), "path": None} for row in range(3)],
        "price": [decimal.Decimal("-1.25")] * 3,
        "time": pa.array([moment] * 3, pa.timestamp("ns")),
        "nothing": pa.nulls(3),
    }
)
codecs = {"text": "zstd", "label": "snappy", "price": "gzip", "time": "lz4"}
pq.write_table(
    table,
    Path(__file__).with_name("rows.parquet"),
    compression=codecs,
    row_group_size=2,
    write_statistics=False,
    store_schema=False,
)
