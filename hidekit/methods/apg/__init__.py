"""APG, the Adaptive Prompt Generator (Tang, Peng and Zheng, 2023, arXiv:2308.10445)."""
