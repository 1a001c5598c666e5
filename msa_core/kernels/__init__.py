"""CPU kernels in C++, built once for each family of vector instructions. All of them have a twin in PyTorch."""
