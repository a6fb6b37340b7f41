"""Makes `perdure` mean the whole product where that is installed, and otherwise the copy in `perdure_client`."""

import sys
from pathlib import Path

_COPY = Path(__file__).with_name("perdure_client")
_others = [Path(folder) for folder in sys.path if Path(folder) != _COPY]
__path__ = [next(str(each / "perdure") for each in [*_others, _COPY] if (each / "perdure/__init__.py").is_file())]
