"""Measuring tokenizers, ours and other libraries'."""
