import importlib

# Importing the package first switches off the runtimes' telemetry for every test.
importlib.import_module("policyport")
