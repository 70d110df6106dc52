"""How far `decodercheck bench` can be trusted, and how long it takes. Run these on an idle machine."""
