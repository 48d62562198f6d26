"""Where pickled models of 0.1.0 look for their quantizer."""

from aiter_go._integrations.transformers.quantizer import Quantizer, Request

__all__ = ["Quantizer", "Request"]
