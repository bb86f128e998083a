"""The contract, every kind of tokenizer, and learning them."""
