"""Installs a package from conda-forge into Perdure's cache, and prints the folder of its programs.

./run python -m tests.support.conda python=3.15
"""

import sys

from perdure.embedded.programs import Programs, install
from perdure.settings import Settings

if __name__ == "__main__":
    print(install(Programs(sys.argv[1].partition("=")[0], (sys.argv[1],)), Settings().cache_dir))
