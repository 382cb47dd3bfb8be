"""A `Plan` across the turns of a tool-calling agent, independent of any framework."""
