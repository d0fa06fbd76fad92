"""The command line: one file per command, each importing its work on use to keep --help quick."""
