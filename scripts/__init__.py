"""Commands that write `reports/` and generated docs. Run them through `make`."""
