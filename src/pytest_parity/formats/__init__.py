"""One reader for each file format. They need numpy alone, and read one tensor at a time."""
