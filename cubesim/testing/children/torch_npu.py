"""Importing torch_npu in a child process gives it a device like its parent's."""

import json
import os
import sys

from cubesim.testing.session import VARIABLE, Session

del sys.modules[__name__]  # the stand-in takes its place
Session(*json.loads(os.environ[VARIABLE]))
