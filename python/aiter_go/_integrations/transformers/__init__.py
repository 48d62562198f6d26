"""Loading and saving through transformers."""
