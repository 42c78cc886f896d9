"""Approximate RND's parts: gradient features, predictors, and the compiled form of both."""
