"""The CUDA kernels, one a module, each made by `build`. `arguments` explains what they take."""
