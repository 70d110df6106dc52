"""The process that native code runs in. It imports only the standard library, so that it starts at once."""
