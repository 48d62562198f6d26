"""What a child of a process that called `aiter_go.install_as_aiter()` finds when it imports aiter."""

import sys

import aiter_go

sys.modules["aiter"] = aiter_go
aiter_go.install_as_aiter()
