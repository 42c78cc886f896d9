"""Exploration bonuses: torch modules that know nothing of Stable-Baselines3."""
