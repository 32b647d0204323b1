"""CUDA's driver API and NVRTC."""
