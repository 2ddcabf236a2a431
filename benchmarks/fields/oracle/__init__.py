"""Uses a folder as its library's users do, to tell what a change does. It never runs parity."""
