"""Tables: files to Arrow, a schema that is inferred once and stored, and inputs from both."""
