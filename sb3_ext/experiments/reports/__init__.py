"""Metrics, tables and figures, from what run folders hold."""
