"""Checking a submission folder. Nothing in it is imported or run."""
