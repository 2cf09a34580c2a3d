"""`make setup`: looks at the host, makes a plan, prints it and carries it out. It needs only pip."""
