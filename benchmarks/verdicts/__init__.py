"""Model-written decoders whose author did not see the laws: attempts at a false pass, and correct but odd designs."""
