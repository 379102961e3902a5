"""From grids on float weights to packed codes and the kernels that read them."""
