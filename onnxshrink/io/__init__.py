"""Models as files: loading, saving, external data, opsets and limits."""
