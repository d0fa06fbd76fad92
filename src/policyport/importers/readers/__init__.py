"""Readers for files that other people made. They run nothing that a file holds, and stay within `limits`."""
