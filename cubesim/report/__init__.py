"""Error figures, and the tables and plots that show them."""
