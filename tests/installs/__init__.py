"""Tests that install the package into environments other than the checkout's."""

import os
import sys

PYTHON = os.environ.get("TESTED_PYTHON", sys.executable)  # the interpreter that the browser tests launch
# Every request goes to a port that nothing listens on.
NO_NETWORK = {
    name: "http://127.0.0.1:9"
    for scheme in ("http", "https")
    for name in (f"{scheme}_proxy", f"{scheme.upper()}_PROXY")
}
NO_NETWORK |= {"no_proxy": "", "NO_PROXY": ""}
