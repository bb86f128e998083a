"""Corpora and shards from the Hugging Face Hub: the challenge's, and any other."""
