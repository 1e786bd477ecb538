"""Reports and figures as text and as HTML."""
