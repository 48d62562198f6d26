"""The benchmark behind `python -m aiter_go bench`. docs/benchmark.md describes the method."""
