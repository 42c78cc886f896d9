"""Stable-Baselines3 agents for deep exploration. Importing this also registers the environments."""

import lazy_loader

import gym_hardexplore  # noqa: F401
import sb3_ext.storage.moved  # noqa: F401

# The names in __init__.pyi are loaded on first use, so that commands which never train do not wait for torch.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
