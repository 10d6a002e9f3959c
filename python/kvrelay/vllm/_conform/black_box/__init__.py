"""Tests anybody's connector by what vLLM sees of it: hits, bytes, free blocks and exceptions."""
