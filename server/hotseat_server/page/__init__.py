"""The web page at /. `static` holds it as the browser gets it, and `routes` serves that."""
