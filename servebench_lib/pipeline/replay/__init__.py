"""A run's own requests, played through its fitted stages with something changed. See `docs/capacity.md`."""
