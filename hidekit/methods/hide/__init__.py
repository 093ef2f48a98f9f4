"""HiDe-Prompt (Wang et al., 2023, arXiv:2310.07234), a file for each of the paper's steps."""
