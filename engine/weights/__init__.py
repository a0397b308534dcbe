"""Weight formats: from the tensors of a checkpoint to the quantized parts that kernels pack."""
