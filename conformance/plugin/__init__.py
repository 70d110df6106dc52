"""The pytest plugin: one test for each law."""
