"""The packed table: documents of tokens, served as rows of one length."""
