"""Faults planted in decoders that share no code with the reference, scored beside other tools."""
