"""NumPy arrays to and from the bytes of Zarr nodes. Zarr itself never touches the disk, so writes stay atomic."""

from typing import Any

import msgspec
import numpy as np
import xxhash
import zarr
from zarr.codecs import Crc32cCodec, ZstdCodec
from zarr.core.buffer.cpu import Buffer

from vqa_pipe.pipeline.store.files import METADATA

_FLAT_KEYS: Any = {"name": "default", "separator": "."}
_KEEP_ALL: Any = {"write_empty_chunks": True}
_CHUNK_BYTES = 64 * 2**20


def encode_part(features: np.ndarray, chunk_rows: int) -> tuple[dict[str, Any], bytes]:
    """The array's metadata and its one shard. Features barely compress, and are read faster raw."""
    rows, width = len(features), max(1, features.shape[1])
    memory: dict[str, Any] = {}
    array = zarr.create_array(
        memory,
        shape=features.shape,
        dtype=features.dtype,
        chunks=(chunk_rows, width),
        shards=(max(1, -(-rows // chunk_rows)) * chunk_rows, width),
        compressors=[Crc32cCodec()],
        fill_value=float("nan"),
        chunk_key_encoding=_FLAT_KEYS,
        config=_KEEP_ALL,
    )
    if features.size:
        array[:] = features
    metadata = msgspec.json.decode(memory.pop(METADATA).to_bytes())
    return metadata, b"".join(shard.to_bytes() for shard in memory.values())


def unreadable_rows(files: dict[str, bytes], spans: dict[str, slice]) -> set[str]:
    """The names of those spans of a part's rows that Zarr cannot read."""

    def readable(rows: slice) -> bool:
        try:
            zarr.open_array(_in_memory(files), mode="r")[rows]
        except Exception:
            return False
        return True

    return set() if readable(slice(None)) else {name for name, rows in spans.items() if not readable(rows)}


def encode_group(arrays: dict[str, np.ndarray]) -> dict[str, bytes]:
    memory: dict[str, Any] = {}
    group = zarr.create_group(memory, attributes={"checksums": _checksums(arrays)})
    for name, values in arrays.items():
        rows = min(len(values), _CHUNK_BYTES // max(1, values[:1].nbytes))
        group.create_array(
            name,
            data=values,
            chunks=(max(1, rows), *(max(1, side) for side in values.shape[1:])),
            compressors=[ZstdCodec(level=1), Crc32cCodec()],
            fill_value=float("nan") if values.dtype.kind == "f" else np.iinfo(values.dtype).max,
            chunk_key_encoding=_FLAT_KEYS,
            config=_KEEP_ALL,
        )
    return {name: data.to_bytes() for name, data in memory.items()}


def decode_group(files: dict[str, bytes]) -> dict[str, np.ndarray]:
    """Raises an exception unless every array is as it was written."""
    group = zarr.open_group(_in_memory(files), mode="r")
    checksums: Any = group.attrs["checksums"]
    arrays = {name: np.asarray(group[name]) for name in checksums}
    if _checksums(arrays) != checksums:
        raise ValueError("its checksums do not match")
    return arrays


def _in_memory(files: dict[str, bytes]) -> dict[str, Any]:
    return {name: Buffer.from_bytes(data) for name, data in files.items()}


def _checksums(arrays: dict[str, np.ndarray]) -> dict[str, str]:
    return {name: xxhash.xxh3_64_hexdigest(values.tobytes()) for name, values in arrays.items()}
