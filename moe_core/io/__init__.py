"""Direct reads into caller-owned memory, and the reader threads."""
