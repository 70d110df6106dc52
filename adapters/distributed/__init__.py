"""Decoders that run on several ranks. Rank 0 drives, and the others make each of its calls too."""
