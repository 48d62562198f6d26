"""The entry points for whole models: `quantize_model`, `from_pretrained` and `save_pretrained`.

`import aiter_go` imports this package, so the integrations are imported inside functions.
"""

import sys

from aiter_go import _formats
from aiter_go._nn import experts, linear, parallel, weight

# Pickles of 0.1.0 name their classes by these modules, and by `hooks`.
_MOVED = {"experts": experts, "linear": linear, "packed": _formats, "parallel": parallel, "weight": weight}
sys.modules.update({f"{__name__}.{name}": module for name, module in _MOVED.items()})
