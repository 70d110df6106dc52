"""Correct decoders in three styles. Each step that a fault replaces is a method of its own."""
