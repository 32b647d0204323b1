"""Translates what `torch.export` makes of a module. Only this package imports PyTorch."""
