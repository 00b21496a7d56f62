"""From running processes to what the judge needs to know of them."""
