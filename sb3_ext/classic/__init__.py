"""Bandit and least-squares agents, small enough to read beside the papers."""

import lazy_loader

# The names in __init__.pyi are loaded on first use, so that listing the agents does not wait for torch.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
