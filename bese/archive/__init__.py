"""The part of the model file that needs no model: its container, and the tokenizer in it."""
