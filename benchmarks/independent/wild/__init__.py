"""Nine pairs of libraries, mostly of one build, to develop on."""
