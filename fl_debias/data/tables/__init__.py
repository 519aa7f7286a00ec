"""Files of rows and columns, and what their cells mean."""
