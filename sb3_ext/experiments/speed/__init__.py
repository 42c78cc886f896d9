"""Benchmarks, each as a ratio to a peer."""
