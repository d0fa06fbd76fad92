"""Small files that ask for a great deal are refused, in a process that has little memory to give."""

import io
import json
import pickle
import struct
import subprocess
import sys
import zipfile

import pytest
import torch

MIB = 1 << 20
# Reads each file with 300 MiB to spare beyond what the imports took.
CAPPED = """
import json, resource, sys
from pathlib import Path
from policyport import InputError, import_policy
from policyport.importers.readers.yaml import read_yaml
import policyport.importers.sb3.files

cap = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize() + (300 << 20)
resource.setrlimit(resource.RLIMIT_AS, (cap, cap))
messages = {}
for path in Path(sys.argv[1]).iterdir():
    try:
        (read_yaml if path.suffix == ".yml" else import_policy)(path)
    except InputError as error:
        messages[path.name] = str(error)
print(json.dumps(messages))
"""


def zipped(contents):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
        for name, chunks in contents.items():
            with archive.open(name, "w") as member:
                member.writelines(chunks)
    return buffer.getvalue()


def zeros(name, *others):
    return zipped({name: [bytes(MIB)] * 400} | {other: [b"x"] for other in others})


def understated(bomb):
    """The directory claims that the first member is small."""
    data = bytearray(bomb)
    struct.pack_into("<I", data, data.index(b"PK\x01\x02") + 24, 1000)
    return bytes(data)


def one_storage_many_tensors():
    buffer, storage = io.BytesIO(), torch.zeros(1)
    torch.save({str(index): storage.expand(1000, 1000) for index in range(2000)}, buffer)
    return buffer.getvalue()


def bombs():
    data = zeros("data", "policy.pth")
    laughs = "a0: &a0 [x, x]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(60))
    return {
        "data.zip": (data, "times its size"),
        "understated.zip": (understated(data), "damaged"),
        "pickle.pt": (zeros("data.pkl"), "times its size"),
        "values.zip": (zipped({"data": [b"[" + b"[]," * 8 * MIB], "policy.pth": [b"x"]}), "values"),
        "members.zip": (zipped({str(index): [] for index in range(50_001)}), "members"),
        "tensors.pt": (one_storage_many_tensors(), "many times its size"),
        "nested.pkl": (b"\x80\x02" + b"]" * 100_000 + b"a" * 99_999 + b".", "levels deep"),
        "operations.pkl": (b"\x80\x02" + b"]" * 2 * MIB + b".", "operations"),
        "length.pkl": (pickle.PROTO + b"\x04" + pickle.BINBYTES8 + struct.pack("<Q", 1 << 40), "damaged"),
        "laughs.yml": (laughs.encode(), "expands"),
        "nested.yml": (b"[" * 500 + b"]" * 500, "levels deep"),
    }


@pytest.mark.skipif(sys.platform != "linux", reason="The memory cap is Linux's")
def test_bombs_are_refused_under_a_memory_cap(tmp_path):
    files = bombs()
    for name, (data, _) in files.items():
        (tmp_path / name).write_bytes(data)
    result = subprocess.run([sys.executable, "-c", CAPPED, tmp_path], capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stderr
    messages = json.loads(result.stdout)
    for name, (_, cause) in files.items():
        assert cause in messages[name]
        assert "MemoryError" not in messages[name]
