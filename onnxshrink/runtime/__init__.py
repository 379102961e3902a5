"""Everything that runs a model. Only this package imports onnxruntime."""
