"""What the tests of stored files share."""

import re

import ml_dtypes
import numpy as np
import pytest

import shardwise as sw

DTYPES = [
    *(np.bool_, np.int8, np.int16, np.int32, np.int64, np.uint8, np.uint16, np.uint32, np.uint64),
    *(np.float16, ml_dtypes.bfloat16, np.float32, np.float64),
]
INDEX = "model.safetensors.index.json"


def numbers(*shape):
    return np.arange(np.prod(shape), dtype=np.float32).reshape(shape)


def assert_refused(path, cause, named=None):
    with pytest.raises(sw.FormatError, match=cause) as raised:
        sw.load(path)
    assert re.fullmatch(rf'load: "{re.escape(str(named or path))}": .+\. .+\.', str(raised.value))


def bytes_read():
    with open("/proc/self/io") as counters:
        return int(counters.readline().split()[1])
