"""Models, data, references and assertions that the tests and the benchmarks share."""
