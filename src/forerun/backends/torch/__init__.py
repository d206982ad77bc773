"""The back end that runs models through transformers. Importing it imports torch.

torch's sums depend on how many rows a pass has, so a near tie can fall otherwise than in plain
decoding. That is rare in f32, and common in bf16 and f16.
"""

import os
import sys
from importlib import import_module

from forerun.errors import ForerunError

# Idle OpenMP threads spin for 10 ms (GNU) or 200 ms (Intel, LLVM), on the cores that a native draft
# needs next. These keep it near 1 ms, which still spans the gaps inside a pass.
_SHORT_SPIN = {"GOMP_SPINCOUNT": "30000", "KMP_BLOCKTIME": "1"}


def _import_torch() -> None:
    # OpenMP reads its variables once, as torch loads. The user's own choice stands.
    chosen = "torch" in sys.modules or "OMP_WAIT_POLICY" in os.environ
    added = [] if chosen else [name for name in _SHORT_SPIN if name not in os.environ]
    os.environ.update({name: _SHORT_SPIN[name] for name in added})
    try:
        import_module("torch").get_num_threads()  # starts OpenMP
        import_module("transformers")
    except ImportError as error:
        raise ForerunError(f'{error}; run pip install ".[torch]" in the checkout') from error
    finally:
        for name in added:
            del os.environ[name]


_import_torch()
