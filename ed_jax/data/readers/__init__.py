"""From files, or objects in memory, to sources of examples."""
