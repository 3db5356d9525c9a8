"""`optimum-cli export openvino --weight-format int8`, which has NNCF compress the weights."""

import sys
import zlib
from contextlib import redirect_stdout
from io import StringIO
from pathlib import Path
from tempfile import TemporaryDirectory

from optimum.commands.optimum_cli import main

MODEL = "--model sentence-transformers/all-MiniLM-L6-v2 --library transformers"

with TemporaryDirectory() as folder:
    options = f"{MODEL} --task feature-extraction --weight-format int8"
    sys.argv = ["optimum-cli", "export", "openvino", *options.split(), folder]
    with redirect_stdout(StringIO()):  # its progress bar shows times
        main()
    weights = Path(folder, "openvino_model.bin").read_bytes()
print(len(weights), zlib.crc32(weights))
