"""What is done with a `Term` beyond computing it: building, inverting and writing one."""
