"""Speed, memory and compile time, measured beside eager and Inductor."""
