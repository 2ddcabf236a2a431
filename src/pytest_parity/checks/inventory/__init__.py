"""Accounts for all that two models ship. Each item agrees, is harmless, differs or is a gap."""
