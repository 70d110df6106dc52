"""Every causal architecture in transformers, shrunk and checked."""
