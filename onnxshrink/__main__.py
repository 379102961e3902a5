"""``python -m onnxshrink``."""

from onnxshrink.cli import main

main()
