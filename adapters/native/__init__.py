"""Decoders in C, C++ or CUDA, behind `decodercheck.h` and in a process of their own."""
