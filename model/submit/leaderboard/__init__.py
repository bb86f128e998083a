"""Ranking runs and submissions, ours or anyone's."""
