"""The element types. A dtype's code is its place in the table, so rows are only ever appended."""

from typing import NamedTuple

import numpy as np


class DType(NamedTuple):
    name: str  # As torch spells it.
    itemsize: int
    safetensors: str | None


DTYPES = (
    DType("bool", 1, "BOOL"),
    DType("uint8", 1, "U8"),
    DType("int8", 1, "I8"),
    DType("uint16", 2, "U16"),
    DType("int16", 2, "I16"),
    DType("uint32", 4, "U32"),
    DType("int32", 4, "I32"),
    DType("uint64", 8, "U64"),
    DType("int64", 8, "I64"),
    DType("float16", 2, "F16"),
    DType("bfloat16", 2, "BF16"),
    DType("float32", 4, "F32"),
    DType("float64", 8, "F64"),
    DType("complex32", 4, None),
    DType("complex64", 8, "C64"),
    DType("complex128", 16, None),
    DType("float8_e4m3fn", 1, "F8_E4M3"),
    DType("float8_e4m3fnuz", 1, "F8_E4M3FNUZ"),
    DType("float8_e5m2", 1, "F8_E5M2"),
    DType("float8_e5m2fnuz", 1, "F8_E5M2FNUZ"),
    DType("float8_e8m0fnu", 1, "F8_E8M0"),
    DType("float4_e2m1fn_x2", 1, "F4"),
)
CODE_OF = {dtype.name: code for code, dtype in enumerate(DTYPES)}
CASTABLE = [CODE_OF[name] for name in ("float32", "float16", "bfloat16")]
ITEMSIZE = np.array([dtype.itemsize for dtype in DTYPES], dtype=np.int64)
