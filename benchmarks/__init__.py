"""Compare onnxshrink with other quantizers. Measures with onnxruntime, never with onnxshrink."""

import os

# Both libraries read these on import, and every tool's process inherits them.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
os.environ["NNCF_CI"] = "1"
