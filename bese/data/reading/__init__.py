"""From files in any format and encoding to documents."""
