"""The operations that join importers, export, parity, benchmarks and reports."""
