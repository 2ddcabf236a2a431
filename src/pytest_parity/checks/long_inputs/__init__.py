"""The parts of the step of `check` that judges long inputs without running one."""
