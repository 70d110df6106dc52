"""Speed and scale, each measured beside its peer or its baseline in one run."""
