"""The speed benchmark: `python -m eval.speed --help`. docs/speed.md gives the method."""
