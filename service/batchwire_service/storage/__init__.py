"""Local files and object stores behind one interface, and finding a dataset's files."""
