"""SGLang's HTTP application, for the processes that a server with several tokenizer managers spawns."""

from importlib import import_module

from tests.sglang.launch import make_importable

make_importable()
app = import_module("sglang.srt.entrypoints.http_server").app
