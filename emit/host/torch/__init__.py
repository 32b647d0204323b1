"""PyTorch's tensors, streams and autograd."""
