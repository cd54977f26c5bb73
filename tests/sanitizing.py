"""A plugin for scripts/sanitize.sh. The arena's matrices lie side by side, so reading past one would go unseen."""

import torch

from selfspec.backends.cpu.kernel.arena import Arena

Arena.take = lambda self, shape, dtype: torch.empty(shape, dtype=dtype)
