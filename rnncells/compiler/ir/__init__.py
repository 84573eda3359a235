"""Step graphs and programs: their nodes, the table of operations, and the stored form."""
