"""Where torch's tracing differs from eager, by operator."""
