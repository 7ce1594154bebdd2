"""The client of SGLang."""
