"""Runs programs as host vector code, through LLVM."""
