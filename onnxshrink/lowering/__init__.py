"""Lowering fake-quantized weights to packed codes and the kernels that read them."""
