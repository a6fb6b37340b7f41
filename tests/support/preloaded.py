"""What the process that `forked` forks from has loaded."""

import gc
from importlib import import_module

from perdure.llm import prices, tokens

for name in ("perdure.cli.main", "perdure.api.app", "perdure.worker", "openai.resources", "anthropic.resources"):
    import_module(name)
tokens.encoding()
prices.warm_up()
gc.freeze()
