"""The one public error."""


class DecoderCheckError(Exception):
    """The check could not be made. The message gives the cause and what to do next."""
