"""The client of a vLLM, which is either a server or a Python object."""
