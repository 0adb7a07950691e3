"""The commands. Each parses its flags, calls the library and reports."""
