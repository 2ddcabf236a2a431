"""What runs in the other interpreter: Python 3.8 or later, numpy, and that side's framework."""
