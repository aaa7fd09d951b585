"""A C++ and CUDA engine for large language models, behind LMDeploy's interface."""
