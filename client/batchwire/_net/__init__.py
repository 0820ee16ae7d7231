"""Getting rows from one server or several, whatever happens to them."""
