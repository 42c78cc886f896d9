"""The Q-network and what it is made of, in plain torch."""

from sb3_ext.storage.moved import moved_from

__getattr__ = moved_from(__name__)
