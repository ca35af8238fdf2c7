"""MLA, dense and sparse. vLLM absorbs and expands the heads, gathers a prefill's context, and runs the indexer."""
