"""A source's cases and truth on disk, for a port that runs somewhere else."""
