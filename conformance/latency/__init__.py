"""How long a decoder takes, and whether that has grown."""
