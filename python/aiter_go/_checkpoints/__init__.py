"""Reading and writing checkpoints, with no need for transformers."""
