"""The plan checker: its arithmetic, each of its rules, and a study of broken plans."""
