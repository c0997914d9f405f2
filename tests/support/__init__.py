"""A real control plane, and ways to make it misbehave. The benchmarks use these too."""
